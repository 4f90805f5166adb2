// Conventions for every call into the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>

namespace kvplug {

// Throws on failure, and clears the error so that a later, unrelated call does not report it.
void check(cudaError_t result, const char* call);

// Makes a device current, and keeps this thread's calls from breaking a graph capture on another thread.
class DeviceScope {
  public:
    explicit DeviceScope(int device);
    ~DeviceScope();
    DeviceScope(const DeviceScope&) = delete;
    DeviceScope& operator=(const DeviceScope&) = delete;

  private:
    int previous_device_ = -1;  // -1: nothing to go back to
    cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

uint64_t free_gpu_memory(int device);

// For destructors, which may run after the runtime has shut down.
template <class Action>
void clean_up_on(int device, Action&& action) noexcept {
    try {
        const DeviceScope scope(device);
        action();
    } catch (const std::runtime_error&) {
        // The device is gone, and so is the resource that was to be freed.
    }
    cudaGetLastError();
}

}  // namespace kvplug
