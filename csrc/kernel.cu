#include "kernel.h"
#include "kernel_body.h"

namespace kvplug {

// One thread block for each SM is enough. If the compiler had to make room for two, it would spill registers.
__global__ void __launch_bounds__(kThreadsPerBlock, 1) copy_kernel(const PlanView plan) {
    run_kernel_thread(plan, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

__global__ void __launch_bounds__(kThreadsPerBlock)
    checksum_kernel(const char* data, uint64_t length, unsigned long long* sum) {
    atomicAdd(sum, run_checksum_thread(data, length, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x));
}

cudaError_t launch_checksum_kernel(const char* data, uint64_t length, unsigned long long* sum, uint32_t thread_blocks,
                                   cudaStream_t stream) {
    void* arguments[] = {&data, &length, &sum};
    return cudaLaunchKernel(checksum_kernel, dim3(thread_blocks), dim3(kThreadsPerBlock), arguments, 0, stream);
}

cudaError_t launch_copy_kernel(PlanView plan, uint32_t thread_blocks, cudaStream_t stream) {
    void* arguments[] = {&plan};
    return cudaLaunchKernel(copy_kernel, dim3(thread_blocks), dim3(kThreadsPerBlock), arguments, 0, stream);
}

}  // namespace kvplug
