// A plan cut into slices, which a GPU copies one after another.
#pragma once

#include "plan.h"

namespace kvplug {

// With this many slices queued, the link stays busy while the thread that queues them wakes up. And a short copy waits
// only about a millisecond for the slices ahead of it.
constexpr size_t kSlicesInFlight = 3;
constexpr uint64_t kSliceBytes = 16 << 20;
// A slice that is not pinned passes through a pinned buffer. Given pageable memory, the driver would do the same, but
// it would block meanwhile and hold up the engine's launches.
constexpr uint64_t kBufferBytes = 4 << 20;

struct Slice {
    size_t first_span, end_span;
    uint64_t bytes;
    bool is_buffered;
    size_t whole_layers = 0;  // if a layer ends with this slice, how many layers have ended
};

struct SlicedPlan {
    // `buffers` has kBufferBytes for each slice in flight.
    SlicedPlan(const Plan& plan, const char* buffers);

    // Copies a buffered slice between its buffer and the plan's memory, in the plan's direction.
    void copy_on_host(const Slice& slice) const;

    bool uses_buffers = false;
    std::vector<Slice> slices;
    std::vector<Span> spans;  // at the addresses that the GPU copies

  private:
    void add(Span span, bool is_buffered, const char* buffers);

    std::vector<uint64_t> plan_addresses_;  // each span's address in the plan's own memory
    const bool to_host_;
};

}  // namespace kvplug
