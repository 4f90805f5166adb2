// A checked description of one copy. Its size grows with blocks plus regions, not with their product.
#pragma once

#include <atomic>
#include <tuple>
#include <utility>
#include <vector>

#include "fragments.h"
#include "chunk_memory.h"

namespace kvplug {

// The engine's memory for one group.
struct BlockMemory {
    // The address and size of an allocation; then a region's offset in it, its stride and its length.
    using RegionSpec = std::tuple<uint64_t, uint64_t, uint64_t, uint64_t, uint64_t>;

    BlockMemory(const std::vector<RegionSpec>& specs, uint64_t block_count);

    // Regions that are alike and evenly spaced, as an engine's layers usually are, whichever storages they belong to.
    struct Band {
        uint64_t regions;
        uint64_t pitch;  // from one region's address to the next
    };

    std::vector<Region> regions;
    std::vector<Band> bands;  // for each region, the longest band that begins with it
    uint64_t block_count;
    uint64_t block_bytes = 0;
    // Whether the driver accepts a 2D copy across these regions' allocations. Only trying can tell.
    mutable std::atomic<bool> allows_strided_copies{true};

  private:
    void find_bands();
};

// Where one chunk lies in host memory: offsets and lengths, in the order of its bytes.
using Extents = std::vector<std::pair<uint64_t, uint64_t>>;

// A layer's bytes in each block: for each part, a region's index, an offset in that region, and a length.
using LayerParts = std::vector<std::tuple<uint64_t, uint64_t, uint64_t>>;

// The engine's memory and the host memory must both outlive the plan.
struct Plan {
    Plan(const BlockMemory& engine, std::vector<int64_t> blocks, const ChunkMemory& host,
         const std::vector<Extents>& chunks, bool to_host);

    // Puts the spans in the order of these layers, which together must make up a block.
    void order_by_layer(const std::vector<LayerParts>& layers);

    PlanView view() const;
    uint64_t bytes() const;
    // Like bytes(), but including skipped blocks.
    uint64_t span_bytes() const { return blocks.size() * engine.block_bytes; }
    uint64_t mean_fragment_bytes() const { return mean_copy_bytes(false); }
    // The mean size of a copy that takes the same fragment from all the regions of a band.
    uint64_t mean_strided_bytes() const { return mean_copy_bytes(engine.allows_strided_copies && layer_ends.empty()); }

    const BlockMemory& engine;
    const ChunkMemory& host;
    const std::vector<int64_t> blocks;
    const uint64_t blocks_per_chunk;
    const bool to_host;
    std::vector<Span> spans;
    std::vector<size_t> layer_ends;  // for each layer, the index after its last span; empty unless ordered by layer

  private:
    uint64_t mean_copy_bytes(bool by_band) const;
    void check_blocks() const;
    void add_spans(const Extents& extents, uint64_t first_slot);
};

}  // namespace kvplug
