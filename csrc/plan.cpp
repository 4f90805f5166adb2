#include "plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "slices.h"

namespace kvplug {

using std::invalid_argument;
using std::to_string;
using Wide = unsigned __int128;  // sums and products of 64-bit sizes cannot overflow it

BlockMemory::BlockMemory(const std::vector<RegionSpec>& specs, uint64_t block_count) : block_count(block_count) {
    if (specs.empty() || block_count == 0) throw invalid_argument("engine memory needs a region and a block");
    for (const auto& [address, size, offset, stride, length] : specs) {
        if (length == 0) throw invalid_argument("a region is empty");
        if (block_count > 1 && stride < length) throw invalid_argument("a region's blocks overlap");
        if (address == 0 || Wide{address} + size > UINT64_MAX || Wide{block_bytes} + length > UINT64_MAX) {
            throw invalid_argument("a region's allocation is not in memory");
        }
        if (Wide{block_count - 1} * stride + offset + length > size) {
            throw invalid_argument("a region runs past the end of its allocation of " + to_string(size) + " bytes");
        }
        regions.push_back({address + offset, stride, length, block_bytes});
        block_bytes += length;
    }
    find_bands();
}

void BlockMemory::find_bands() {
    // CUDA's cudaDevAttrMaxPitch.
    constexpr uint64_t kMostPitch = INT32_MAX;
    bands.assign(regions.size(), {1, 0});
    for (size_t i = regions.size() - 1; i-- > 0;) {
        const Region &region = regions[i], &next = regions[i + 1];
        const uint64_t pitch = next.base - region.base;
        const uint64_t widest_fragment = region.length * (region.stride == region.length ? block_count : 1);
        const bool is_alike = next.length == region.length && next.stride == region.stride;
        if (is_alike && next.base > region.base && widest_fragment <= pitch && pitch <= kMostPitch) {
            bands[i] = {bands[i + 1].pitch == pitch ? bands[i + 1].regions + 1 : 2, pitch};
        }
    }
}

Plan::Plan(const BlockMemory& engine, std::vector<int64_t> ids, const ChunkMemory& host,
           const std::vector<Extents>& chunks, bool to_host)
    : engine(engine),
      host(host),
      blocks(std::move(ids)),
      blocks_per_chunk(chunks.empty() ? 0 : blocks.size() / chunks.size()),
      to_host(to_host) {
    if (blocks_per_chunk == 0 || blocks_per_chunk * chunks.size() != blocks.size()) {
        throw invalid_argument(to_string(blocks.size()) + " blocks do not make " + to_string(chunks.size()) + " chunks");
    }
    if (Wide{blocks.size()} * engine.block_bytes > UINT64_MAX) throw invalid_argument("the copy is too large");
    check_blocks();
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) add_spans(chunks[chunk], chunk * blocks_per_chunk);
}

void Plan::check_blocks() const {
    for (const int64_t block : blocks) {
        // A store that skipped a block would publish whatever the pool held before.
        if (block == kSkipBlock && !to_host) continue;
        if (block < 0 || static_cast<uint64_t>(block) >= engine.block_count) {
            throw invalid_argument("block " + to_string(block) + " is not among the " + to_string(engine.block_count));
        }
    }
}

void Plan::add_spans(const Extents& extents, uint64_t first_slot) {
    const uint64_t chunk_bytes = blocks_per_chunk * engine.block_bytes;
    uint64_t placed = 0;
    for (auto [offset, length] : extents) {
        host.check_range(offset, length);
        for (const uint64_t end = offset + std::min(length, chunk_bytes - placed); offset < end;) {
            const uint64_t part = std::min(end - offset, host.piece_bytes() - offset % host.piece_bytes());
            spans.push_back({host.address() + offset, part, placed, first_slot});
            offset += part;
            placed += part;
        }
    }
    if (placed < chunk_bytes) {
        throw invalid_argument("a chunk of " + to_string(chunk_bytes) + " bytes has room for " + to_string(placed));
    }
}

namespace {

// Where a layer lies in every chunk: offsets and lengths.
Extents chunk_ranges(const LayerParts& parts, const BlockMemory& engine, uint64_t blocks_per_chunk) {
    Extents ranges;
    for (const auto& [index, offset, length] : parts) {
        if (index >= engine.regions.size() || length == 0 || Wide{offset} + length > engine.regions[index].length) {
            throw invalid_argument("a part of a layer lies outside its region");
        }
        const Region& region = engine.regions[index];
        for (uint64_t slot = 0; slot < blocks_per_chunk; ++slot) {
            ranges.emplace_back(region.bytes_before * blocks_per_chunk + slot * region.length + offset, length);
        }
    }
    std::sort(ranges.begin(), ranges.end());
    Extents joined;
    for (const auto& [begin, length] : ranges) {
        if (joined.empty() || joined.back().first + joined.back().second != begin) joined.emplace_back(begin, 0);
        joined.back().second += length;
    }
    return joined;
}

}  // namespace

void Plan::order_by_layer(const std::vector<LayerParts>& layers) {
    std::vector<Span> ordered;
    std::vector<size_t> ends;
    Wide covered = 0;
    for (const LayerParts& parts : layers) {
        const Extents ranges = chunk_ranges(parts, engine, blocks_per_chunk);
        for (const Span& span : spans) {
            for (const auto& [offset, length] : ranges) {
                const uint64_t begin = std::max(offset, span.chunk_offset);
                const uint64_t end = std::min(offset + length, span.chunk_offset + span.length);
                if (begin >= end) continue;
                ordered.push_back({span.host + (begin - span.chunk_offset), end - begin, begin, span.first_slot});
                covered += end - begin;
            }
        }
        if (ordered.size() == (ends.empty() ? 0 : ends.back())) throw invalid_argument("a layer is empty");
        ends.push_back(ordered.size());
    }
    if (covered != span_bytes()) throw invalid_argument("the layers do not make up a block");
    spans = std::move(ordered);
    layer_ends = std::move(ends);
}

PlanView Plan::view() const {
    return {engine.regions.data(), blocks.data(), spans.data(), engine.regions.size(), spans.size(), blocks_per_chunk, to_host};
}

uint64_t Plan::bytes() const {
    return (blocks.size() - std::count(blocks.begin(), blocks.end(), kSkipBlock)) * engine.block_bytes;
}

uint64_t Plan::mean_copy_bytes(bool by_band) const {
    uint64_t copied = 0, runs = 0;
    for (size_t slot = 0; slot < blocks.size(); ++slot) {
        if (blocks[slot] == kSkipBlock) continue;
        ++copied;
        runs += slot % blocks_per_chunk == 0 || blocks[slot - 1] == kSkipBlock || blocks[slot] != blocks[slot - 1] + 1;
    }
    uint64_t copies = 0;
    for (size_t i = 0; i < engine.regions.size();) {
        const Region& region = engine.regions[i];
        copies += region.stride == region.length ? runs : copied;
        // No copy reaches beyond a slice, which holds few layers of a very large chunk.
        const uint64_t most_rows = std::max<uint64_t>(kSliceBytes / (region.length * blocks_per_chunk), 1);
        i += by_band ? std::min(engine.bands[i].regions, most_rows) : 1;
    }
    // No copy reaches beyond a span either, which by layer may be a small part of a block.
    if (!layer_ends.empty()) copies = std::max<uint64_t>(copies, spans.size() * copied / blocks.size());
    return copies == 0 ? 0 : copied * engine.block_bytes / copies;
}

}  // namespace kvplug
