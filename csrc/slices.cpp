#include "slices.h"

#include "stream_copy.h"

namespace kvplug {

SlicedPlan::SlicedPlan(const Plan& plan, const char* buffers) : to_host_(plan.to_host) {
    const uint64_t pinned_end = plan.host.address() + plan.host.pinned_bytes();
    size_t layer = 0;
    for (size_t i = 0; i < plan.spans.size(); ++i) {
        Span rest = plan.spans[i];
        const bool is_buffered = rest.host + rest.length > pinned_end;
        uses_buffers |= is_buffered;
        while (rest.length) {
            const uint64_t length = smaller(rest.length, is_buffered ? kBufferBytes : kSliceBytes);
            add({rest.host, length, rest.chunk_offset, rest.first_slot}, is_buffered, buffers);
            rest = {rest.host + length, rest.length - length, rest.chunk_offset + length, rest.first_slot};
        }
        if (layer < plan.layer_ends.size() && i + 1 == plan.layer_ends[layer]) slices.back().whole_layers = ++layer;
    }
}

void SlicedPlan::add(Span span, bool is_buffered, const char* buffers) {
    const uint64_t room = is_buffered ? kBufferBytes : kSliceBytes;
    if (slices.empty() || slices.back().whole_layers || slices.back().is_buffered != is_buffered ||
        slices.back().bytes + span.length > room) {
        slices.push_back({spans.size(), spans.size(), 0, is_buffered});
    }
    Slice& slice = slices.back();
    plan_addresses_.push_back(span.host);
    if (is_buffered) {
        span.host = reinterpret_cast<uint64_t>(buffers) + (slices.size() - 1) % kSlicesInFlight * kBufferBytes + slice.bytes;
    }
    spans.push_back(span);
    slice.end_span = spans.size();
    slice.bytes += span.length;
}

void SlicedPlan::copy_on_host(const Slice& slice) const {
    static const CopyFunction copy = copy_function(instruction_sets().front());
    for (size_t i = slice.first_span; i < slice.end_span; ++i) {
        char *buffer = reinterpret_cast<char*>(spans[i].host), *pool = reinterpret_cast<char*>(plan_addresses_[i]);
        copy(to_host_ ? pool : buffer, to_host_ ? buffer : pool, spans[i].length);
    }
    finish_streaming();
}

}  // namespace kvplug
