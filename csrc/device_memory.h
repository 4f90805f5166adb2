#pragma once

#include "chunk_memory.h"
#include "gpu_runtime.h"

namespace kvplug {

// A staging buffer on a GPU. It is not torch's, whose allocator may hand out memory that cuFile cannot register.
class DeviceMemory : public ChunkMemory {
  public:
    DeviceMemory(int device, uint64_t size) : ChunkMemory(allocate(device, size), size, size, true), device_(device) {
        pinned_bytes_ = size;
    }
    ~DeviceMemory() { free(); }

    // Makes the device current on this thread, for libraries that use the thread's context. The change is permanent,
    // and so is the relaxed capture mode, which lets the thread run during another thread's graph capture.
    void make_current() const {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        check(cudaSetDevice(device_), "cudaSetDevice");
        check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
    }

    void free() noexcept {
        if (pinned_bytes_.exchange(0)) clean_up_on(device_, [&] { cudaFree(reinterpret_cast<void*>(address_)); });
    }

  private:
    static void* allocate(int device, uint64_t size) {
        if (size == 0) throw std::invalid_argument("device memory needs a size");
        const DeviceScope scope(device);
        void* address = nullptr;
        check(cudaMalloc(&address, size), "cudaMalloc");
        return address;
    }

    const int device_;
};

}  // namespace kvplug
