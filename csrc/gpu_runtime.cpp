#include "gpu_runtime.h"

#include <dlfcn.h>

#include <string>

namespace kvplug {
namespace {

// cudaGetDevice says 0 on a thread that never chose a device, and going back to that would create a context
// on GPU 0 from every rank. Only the driver tells the two cases apart. It is loaded by the first runtime call.
bool thread_has_context() {
    using GetCurrent = int (*)(void**);
    static const auto get_current = [] {
        void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
        return driver ? reinterpret_cast<GetCurrent>(dlsym(driver, "cuCtxGetCurrent")) : nullptr;
    }();
    void* context = nullptr;
    return get_current && get_current(&context) == 0 && context;
}

}  // namespace

void check(cudaError_t result, const char* call) {
    if (result == cudaSuccess) return;
    cudaGetLastError();
    throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(result));
}

DeviceScope::DeviceScope(int device) {
    int current = 0;
    check(cudaGetDevice(&current), "cudaGetDevice");
    if (current != device && thread_has_context()) previous_device_ = current;
    check(cudaSetDevice(device), "cudaSetDevice");
    check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "cudaThreadExchangeStreamCaptureMode");
}

DeviceScope::~DeviceScope() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    if (previous_device_ >= 0) cudaSetDevice(previous_device_);
}

uint64_t free_gpu_memory(int device) {
    const DeviceScope scope(device);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return free;
}

}  // namespace kvplug
