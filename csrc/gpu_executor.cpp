#include "gpu_executor.h"

#include <algorithm>
#include <utility>

#include "gpu_runtime.h"
#include "kernel.h"

namespace kvplug {
namespace {

// The GPU starts on one batch while the next is being listed.
constexpr size_t kBatchSize = 4096;
// Taken at start-up, before the engine has filled the device; enough for prompts of a million tokens.
constexpr size_t kInitialTableBytes = 1 << 20;

template <class T>
size_t bytes_of(const std::vector<T>& table) {
    return table.size() * sizeof(T);
}

// Copies a table to `cursor` and moves that on.
template <class T>
const T* upload(const std::vector<T>& table, char*& cursor, cudaStream_t stream) {
    check(cudaMemcpyAsync(cursor, table.data(), bytes_of(table), cudaMemcpyHostToDevice, stream), "cudaMemcpyAsync");
    return reinterpret_cast<const T*>(std::exchange(cursor, cursor + bytes_of(table)));
}

cudaError_t copy_as_batch([[maybe_unused]] Descriptors& batch, [[maybe_unused]] bool to_host,
                          [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 12080
    cudaMemcpyAttributes attributes{};
    // The engine's blocks are complete only once the stream gets here; a committed chunk already is.
    attributes.srcAccessOrder = to_host ? cudaMemcpySrcAccessOrderStream : cudaMemcpySrcAccessOrderAny;
    size_t first_copy = 0;
#if CUDART_VERSION >= 13000
    return cudaMemcpyBatchAsync(batch.destinations.data(), batch.sources.data(), batch.lengths.data(),
                                batch.lengths.size(), &attributes, &first_copy, 1, stream);
#else
    size_t failed_copy = 0;
    return cudaMemcpyBatchAsync(batch.destinations.data(), batch.sources.data(), batch.lengths.data(),
                                batch.lengths.size(), &attributes, &first_copy, 1, &failed_copy, stream);
#endif
#else
    return cudaErrorNotSupported;
#endif
}

}  // namespace

GpuExecutor::GpuExecutor(int device) : device_(device) {
    const DeviceScope scope(device_);
    try {
        // The highest priority, or the kernel's few blocks would wait behind all of a prefill's.
        int lowest = 0, highest = 0;
        check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
        check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "cudaStreamCreateWithPriority");
        // Blocking, so that the waiting thread sleeps instead of taking a core from the engine.
        check(cudaEventCreateWithFlags(&done_, cudaEventBlockingSync | cudaEventDisableTiming), "cudaEventCreateWithFlags");
        reserve_tables(kInitialTableBytes);
    } catch (...) {
        destroy();
        throw;
    }
}

template <class Enqueue>
void GpuExecutor::run(cudaEvent_t ready, Enqueue&& enqueue) {
    try {
        check(cudaStreamWaitEvent(stream_, ready, 0), "cudaStreamWaitEvent");
        enqueue();
        check(cudaEventRecord(done_, stream_), "cudaEventRecord");
        check(cudaEventSynchronize(done_), "cudaEventSynchronize");
    } catch (...) {
        // What was enqueued before the failure must not outlive the caller's lease.
        cudaStreamSynchronize(stream_);
        cudaGetLastError();
        throw;
    }
}

void GpuExecutor::run_dma(const Plan& plan, cudaEvent_t ready) {
    const std::lock_guard lock(running_);
    const DeviceScope scope(device_);
    run(ready, [&] { for_each_batch(plan, kBatchSize, [&](Descriptors& batch) { enqueue_batch(batch, plan.to_host); }); });
}

void GpuExecutor::enqueue_batch(Descriptors& batch, bool to_host) {
    if (has_batch_copy_) {
        const cudaError_t result = copy_as_batch(batch, to_host, stream_);
        has_batch_copy_ = result != cudaErrorNotSupported && result != cudaErrorCallRequiresNewerDriver;
        if (has_batch_copy_) return check(result, "cudaMemcpyBatchAsync");
        cudaGetLastError();
    }
    const cudaMemcpyKind kind = to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    for (size_t i = 0; i < batch.lengths.size(); ++i) {
        check(cudaMemcpyAsync(batch.destinations[i], batch.sources[i], batch.lengths[i], kind, stream_), "cudaMemcpyAsync");
    }
}

void GpuExecutor::run_kernel(const Plan& plan, cudaEvent_t ready, uint32_t thread_blocks) {
    if (!plan.is_pinned()) throw std::invalid_argument("the kernel can reach only pinned host memory");
    const std::lock_guard lock(running_);
    const DeviceScope scope(device_);

    // A device may see pinned memory at another address than the host does.
    std::vector<Span> spans = plan.spans;
    for (Span& span : spans) {
        void* mapped = nullptr;
        check(cudaHostGetDevicePointer(&mapped, reinterpret_cast<void*>(span.host), 0), "cudaHostGetDevicePointer");
        span.host = reinterpret_cast<uint64_t>(mapped);
    }

    // Uploaded before the wait for `ready`: a copy from pageable memory may first drain its stream.
    reserve_tables(bytes_of(plan.engine.regions) + bytes_of(plan.blocks) + bytes_of(spans));
    char* cursor = static_cast<char*>(tables_);
    PlanView view = plan.view();
    view.regions = upload(plan.engine.regions, cursor, stream_);
    view.blocks = upload(plan.blocks, cursor, stream_);
    view.spans = upload(spans, cursor, stream_);
    run(ready, [&] { check(launch_copy_kernel(view, thread_blocks, stream_), "launching the copy kernel"); });
}

void GpuExecutor::reserve_tables(size_t bytes) {
    if (bytes <= tables_bytes_) return;
    bytes = std::max(bytes, 2 * tables_bytes_);
    void* larger = nullptr;
    check(cudaMalloc(&larger, bytes), "cudaMalloc");
    tables_bytes_ = bytes;
    if (void* old = std::exchange(tables_, larger)) check(cudaFree(old), "cudaFree");
}

void GpuExecutor::destroy() noexcept {
    clean_up_on(device_, [&] {
        if (tables_) cudaFree(tables_);
        if (done_) cudaEventDestroy(done_);
        if (stream_) cudaStreamDestroy(stream_);
    });
}

}  // namespace kvplug
