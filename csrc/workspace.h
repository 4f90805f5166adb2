// What one running copy needs on a GPU besides its stream.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "slices.h"

namespace kvplug {

// The device must be current for each call, and for the destructor.
class Workspace {
  public:
    // Everything is allocated now: later the engine has filled the device, and allocating would stall its launches.
    Workspace();
    ~Workspace() { free(); }
    Workspace(const Workspace&) = delete;
    Workspace& operator=(const Workspace&) = delete;

    // Queues the upload of a plan's tables, with these spans in place of its own, and gives the view for a kernel.
    PlanView upload_tables(const Plan& plan, const std::vector<Span>& spans, cudaStream_t stream);

    std::array<cudaEvent_t, kSlicesInFlight> slice_done{};
    void* buffers = nullptr;  // pinned, for a SlicedPlan
    void *host_tables = nullptr, *device_tables = nullptr;

  private:
    void reserve_tables(size_t bytes);
    void free() noexcept;

    size_t table_bytes_ = 0;
};

}  // namespace kvplug
