#include "workspace.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "gpu_runtime.h"

namespace kvplug {
namespace {

// Enough for a prompt of a million tokens.
constexpr size_t kInitialTableBytes = 1 << 20;

template <class T>
size_t bytes_of(const std::vector<T>& table) {
    return table.size() * sizeof(T);
}

void allocate_pinned(void** address, size_t bytes) {
    check(cudaHostAlloc(address, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "cudaHostAlloc");
}

}  // namespace

Workspace::Workspace() {
    try {
        for (cudaEvent_t& event : slice_done) {
            // Blocking, so that the waiting thread sleeps instead of taking a core from the engine.
            check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming), "cudaEventCreateWithFlags");
        }
        allocate_pinned(&buffers, kSlicesInFlight * kBufferBytes);
        reserve_tables(kInitialTableBytes);
    } catch (...) {
        free();
        throw;
    }
}

PlanView Workspace::upload_tables(const Plan& plan, const std::vector<Span>& spans, cudaStream_t stream) {
    std::vector<Span> mapped = spans;
    for (Span& span : mapped) {
        // A device may see pinned memory at another address than the host does.
        void* address = reinterpret_cast<void*>(span.host);
        if (!plan.host.is_on_device()) check(cudaHostGetDevicePointer(&address, address, 0), "cudaHostGetDevicePointer");
        span.host = reinterpret_cast<uint64_t>(address);
    }
    reserve_tables(bytes_of(plan.engine.regions) + bytes_of(plan.blocks) + bytes_of(mapped));
    size_t used = 0;
    const auto append = [&](const auto& table) {
        std::memcpy(static_cast<char*>(host_tables) + used, table.data(), bytes_of(table));
        const char* on_device = static_cast<char*>(device_tables) + std::exchange(used, used + bytes_of(table));
        return reinterpret_cast<decltype(table.data())>(on_device);
    };
    PlanView view = plan.view();
    view.regions = append(plan.engine.regions);
    view.blocks = append(plan.blocks);
    view.spans = append(mapped);
    check(cudaMemcpyAsync(device_tables, host_tables, used, cudaMemcpyHostToDevice, stream), "cudaMemcpyAsync");
    return view;
}

void Workspace::reserve_tables(size_t bytes) {
    if (bytes <= table_bytes_) return;
    bytes = std::max(bytes, 2 * table_bytes_);
    // The old tables stay until the new ones exist, so that shorter copies still work after a failure.
    void* larger = nullptr;
    check(cudaMalloc(&larger, bytes), "cudaMalloc");
    if (void* old = std::exchange(device_tables, larger)) check(cudaFree(old), "cudaFree");
    allocate_pinned(&larger, bytes);
    if (void* old = std::exchange(host_tables, larger)) check(cudaFreeHost(old), "cudaFreeHost");
    table_bytes_ = bytes;
}

void Workspace::free() noexcept {
    if (device_tables) cudaFree(device_tables);
    if (host_tables) cudaFreeHost(host_tables);
    if (buffers) cudaFreeHost(buffers);
    for (const cudaEvent_t event : slice_done) {
        if (event) cudaEventDestroy(event);
    }
}

}  // namespace kvplug
