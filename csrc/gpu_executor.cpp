#include "gpu_executor.h"

#include "dma_copies.h"
#include "gpu_runtime.h"
#include "kernel.h"

namespace kvplug {

// Copies of one row each.
struct GpuExecutor::Batch {
    std::vector<void*> destinations, sources;
    std::vector<size_t> lengths;

    void add(char* destination, char* source, size_t length) {
        destinations.push_back(destination);
        sources.push_back(source);
        lengths.push_back(length);
    }

    cudaError_t enqueue([[maybe_unused]] bool to_host, [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 12080
        cudaMemcpyAttributes attributes{};
        // A committed chunk does not change, so the driver may read it early.
        attributes.srcAccessOrder = to_host ? cudaMemcpySrcAccessOrderStream : cudaMemcpySrcAccessOrderAny;
        size_t first_copy = 0;
#if CUDART_VERSION >= 13000
        return cudaMemcpyBatchAsync(destinations.data(), sources.data(), lengths.data(), lengths.size(), &attributes,
                                    &first_copy, 1, stream);
#else
        size_t failed_copy = 0;
        return cudaMemcpyBatchAsync(destinations.data(), sources.data(), lengths.data(), lengths.size(), &attributes,
                                    &first_copy, 1, &failed_copy, stream);
#endif
#else
        return cudaErrorNotSupported;
#endif
    }
};

namespace {

cudaMemcpyKind kind_of(const Plan& plan) {
    if (plan.host.is_on_device()) return cudaMemcpyDeviceToDevice;
    return plan.to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
}

// Queues a 2D copy. Returns false if the driver refuses it, in which case nothing was copied.
bool enqueue_strided(const DmaCopy& copy, const Plan& plan, cudaStream_t stream) {
    if (!plan.engine.allows_strided_copies) return false;
    const cudaError_t result = cudaMemcpy2DAsync(copy.destination, copy.destination_pitch, copy.source, copy.source_pitch,
                                                 copy.width, copy.rows, kind_of(plan), stream);
    if (result != cudaErrorInvalidValue && result != cudaErrorInvalidPitchValue) {
        check(result, "cudaMemcpy2DAsync");
        return true;
    }
    cudaGetLastError();
    plan.engine.allows_strided_copies = false;
    return false;
}

}  // namespace

GpuExecutor::GpuExecutor(int device, unsigned most_runs, bool batches) : device_(device), has_batch_copy_(batches) {
    if (most_runs == 0) throw std::invalid_argument("an executor must allow a run");
    const DeviceScope scope(device_);
    try {
        // Use the highest priority, or the kernel's few thread blocks would wait behind all of a prefill's.
        int lowest = 0, highest = 0;
        check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
        check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "cudaStreamCreateWithPriority");
        idle_workspaces_.resize(most_runs);
    } catch (...) {
        close();
        throw;
    }
}

template <class Work>
void GpuExecutor::with_workspace(cudaEvent_t ready, bool is_by_layer, Work&& work) {
    const DeviceScope scope(device_);
    // Wait on the host. A wait in the stream would stop the copies of other callers, whose blocks are ready.
    if (ready && !is_by_layer) check(cudaEventSynchronize(ready), "cudaEventSynchronize");

    std::list<Workspace> borrowed;
    std::unique_lock lock(lock_);
    if (!stream_) throw std::runtime_error("the executor is closed");
    workspace_returned_.wait(lock, [&] { return !idle_workspaces_.empty(); });
    borrowed.splice(borrowed.end(), idle_workspaces_, idle_workspaces_.begin());
    lock.unlock();
    const auto give_back = [&] {
        lock.lock();
        idle_workspaces_.splice(idle_workspaces_.begin(), borrowed);
        workspace_returned_.notify_one();
    };
    try {
        // A load by layer waits in the stream instead. The engine's thread waits until its copies are queued, and must
        // not have to wait for its own GPU work too.
        if (is_by_layer) check(cudaStreamWaitEvent(stream_, ready, 0), "cudaStreamWaitEvent");
        work(borrowed.front());
    } catch (...) {
        // What was enqueued before the failure must not outlive the caller's lease.
        cudaStreamSynchronize(stream_);
        cudaGetLastError();
        give_back();
        throw;
    }
    give_back();
}

template <class Enqueue>
void GpuExecutor::run_slices(const Plan& plan, const SlicedPlan& sliced, Workspace& workspace, LayerEvents* layers,
                             Enqueue&& enqueue) {
    SliceScheduler::Entry entry(scheduler_, plan.span_bytes());
    const size_t count = sliced.slices.size();
    const bool is_paced = !layers || sliced.uses_buffers;
    for (size_t i = 0; i < count + kSlicesInFlight; ++i) {
        // Slice i takes over the event and the buffer of the slice that it waits for.
        const cudaEvent_t done = workspace.slice_done[i % kSlicesInFlight];
        if (i >= kSlicesInFlight && (is_paced || i >= count)) {
            check(cudaEventSynchronize(done), "cudaEventSynchronize");
            const Slice& ended = sliced.slices[i - kSlicesInFlight];
            if (ended.is_buffered && plan.to_host) sliced.copy_on_host(ended);
        }
        if (i < count) {
            const Slice& slice = sliced.slices[i];
            entry.wait_to_move(slice.bytes);
            if (slice.is_buffered && !plan.to_host) sliced.copy_on_host(slice);
            enqueue(slice);
            check(cudaEventRecord(done, stream_), "cudaEventRecord");
            if (layers && slice.whole_layers) layers->record(slice.whole_layers, stream_);
        }
    }
}

void GpuExecutor::run_dma(const Plan& plan, cudaEvent_t ready, bool strided, LayerEvents* layers) {
    with_workspace(ready, layers != nullptr, [&](Workspace& workspace) {
        const SlicedPlan sliced(plan, static_cast<char*>(workspace.buffers));
        run_slices(plan, sliced, workspace, layers, [&](const Slice& slice) {
            Batch batch;
            for (size_t i = slice.first_span; i < slice.end_span; ++i) {
                for_each_dma_copy(plan, sliced.spans[i], strided, [&](const DmaCopy& copy) {
                    if (copy.rows > 1 && enqueue_strided(copy, plan, stream_)) return;
                    for (uint64_t row = 0; row < copy.rows; ++row) {
                        batch.add(copy.destination + row * copy.destination_pitch, copy.source + row * copy.source_pitch, copy.width);
                    }
                });
            }
            enqueue_batch(batch, plan);
        });
    });
}

void GpuExecutor::enqueue_batch(Batch& batch, const Plan& plan) {
    if (batch.lengths.empty()) return;
    if (has_batch_copy_) {
        const cudaError_t result = batch.enqueue(plan.to_host, stream_);
        if (result != cudaErrorNotSupported && result != cudaErrorCallRequiresNewerDriver) {
            return check(result, "cudaMemcpyBatchAsync");
        }
        has_batch_copy_ = false;
        cudaGetLastError();
    }
    for (size_t i = 0; i < batch.lengths.size(); ++i) {
        check(cudaMemcpyAsync(batch.destinations[i], batch.sources[i], batch.lengths[i], kind_of(plan), stream_), "cudaMemcpyAsync");
    }
}

void GpuExecutor::run_kernel(const Plan& plan, cudaEvent_t ready, uint32_t thread_blocks, LayerEvents* layers) {
    with_workspace(ready, layers != nullptr, [&](Workspace& workspace) {
        const SlicedPlan sliced(plan, static_cast<char*>(workspace.buffers));
        const PlanView whole = workspace.upload_tables(plan, sliced.spans, stream_);
        run_slices(plan, sliced, workspace, layers, [&](const Slice& slice) {
            PlanView part = whole;
            part.spans += slice.first_span;
            part.span_count = slice.end_span - slice.first_span;
            check(launch_copy_kernel(part, thread_blocks, stream_), "launching the copy kernel");
        });
    });
}

uint64_t GpuExecutor::checksum(const DeviceMemory& memory, uint64_t length, uint32_t thread_blocks) {
    memory.check_range(0, length);
    unsigned long long sum = 0;
    with_workspace(nullptr, false, [&](Workspace& workspace) {
        auto* on_device = static_cast<unsigned long long*>(workspace.device_tables);
        const auto* data = reinterpret_cast<const char*>(memory.address());
        check(cudaMemsetAsync(on_device, 0, sizeof sum, stream_), "cudaMemsetAsync");
        check(launch_checksum_kernel(data, length, on_device, thread_blocks, stream_), "launching the checksum kernel");
        check(cudaMemcpyAsync(workspace.host_tables, on_device, sizeof sum, cudaMemcpyDeviceToHost, stream_), "cudaMemcpyAsync");
        check(cudaEventRecord(workspace.slice_done[0], stream_), "cudaEventRecord");
        check(cudaEventSynchronize(workspace.slice_done[0]), "cudaEventSynchronize");
        sum = *static_cast<unsigned long long*>(workspace.host_tables);
    });
    return sum;
}

void GpuExecutor::close() noexcept {
    const std::lock_guard lock(lock_);
    if (!stream_) return;
    clean_up_on(device_, [&] {
        idle_workspaces_.clear();
        cudaStreamDestroy(stream_);
    });
    stream_ = nullptr;
}

}  // namespace kvplug
