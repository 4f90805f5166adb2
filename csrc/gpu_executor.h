#pragma once

#include <cuda_runtime_api.h>

#include <list>

#include "device_memory.h"
#include "layer_events.h"
#include "slice_scheduler.h"
#include "workspace.h"

namespace kvplug {

// Runs plans on a stream of its own. Several threads may call it at once, and their plans take turns by the slice.
//
// A run starts once the event `ready` has happened. When it returns or throws, no copy of it is still running.
// A run with `layers` is queued whole and at once, and later runs wait behind it, so it needs an executor of its own.
class GpuExecutor {
  public:
    // Beyond `most_runs` at a time, callers wait. Without `batches`, cudaMemcpyBatchAsync is never called.
    GpuExecutor(int device, unsigned most_runs, bool batches);
    ~GpuExecutor() { close(); }

    void run_dma(const Plan& plan, cudaEvent_t ready, bool strided, LayerEvents* layers);
    void run_kernel(const Plan& plan, cudaEvent_t ready, uint32_t thread_blocks, LayerEvents* layers);
    // The checksum of the first `length` bytes. Nothing may still be writing them.
    uint64_t checksum(const DeviceMemory& memory, uint64_t length, uint32_t thread_blocks);
    // No run may be under way. This may wait for all of the device's work.
    void close() noexcept;

  private:
    struct Batch;

    template <class Work>
    void with_workspace(cudaEvent_t ready, bool is_by_layer, Work&& work);
    template <class Enqueue>
    void run_slices(const Plan& plan, const SlicedPlan& sliced, Workspace& workspace, LayerEvents* layers, Enqueue&& enqueue);
    void enqueue_batch(Batch& batch, const Plan& plan);

    const int device_;
    cudaStream_t stream_ = nullptr;
    std::atomic<bool> has_batch_copy_;
    SliceScheduler scheduler_;
    std::mutex lock_;
    std::condition_variable workspace_returned_;
    std::list<Workspace> idle_workspaces_;
};

}  // namespace kvplug
