// A plan as the copies that a GPU's DMA engines make. Plain C++, so that tests replay them on a CPU.
#pragma once

#include "plan.h"

namespace kvplug {

// `rows` runs of `width` bytes. None crosses from one pinned piece into the next.
struct DmaCopy {
    char* destination;
    char* source;
    uint64_t width;
    uint64_t rows = 1;
    uint64_t destination_pitch = 0;
    uint64_t source_pitch = 0;
};

// DMA costs about a microsecond a copy, which is longer than a small fragment takes on the link. So with `strided`, one
// copy takes the same block from every layer of a band. The copies are then large however the blocks are scattered.
template <class Visit>
void for_each_dma_copy(const Plan& plan, const Span& span, bool strided, Visit&& visit) {
    const PlanView view = plan.view();
    const uint64_t end = span.chunk_offset + span.length;
    for (uint64_t at = span.chunk_offset; at < end;) {
        const Region* region = region_at(view, at);
        const BlockMemory::Band band = plan.engine.bands[region - view.regions];
        // The part of the chunk that belongs to this region.
        const uint64_t begin = region->bytes_before * view.blocks_per_chunk, bytes = region->length * view.blocks_per_chunk;
        const bool is_whole = at == begin && begin + bytes <= end;
        const uint64_t rows = strided && is_whole ? smaller(band.regions, (end - begin) / bytes) : 1;
        for_each_fragment(view, span, at - span.chunk_offset, smaller(begin + bytes, end) - span.chunk_offset,
                          [&](char* destination, char* source, uint64_t width) {
                              visit(view.to_host ? DmaCopy{destination, source, width, rows, bytes, band.pitch}
                                                 : DmaCopy{destination, source, width, rows, band.pitch, bytes});
                          });
        at = begin + rows * bytes;
    }
}

}  // namespace kvplug
