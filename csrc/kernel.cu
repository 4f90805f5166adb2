#include "kernel.h"
#include "kernel_body.h"

namespace kvplug {

__global__ void __launch_bounds__(kThreadsPerBlock) copy_kernel(const PlanView plan) {
    run_kernel_thread(plan, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

cudaError_t launch_copy_kernel(PlanView plan, uint32_t thread_blocks, cudaStream_t stream) {
    void* arguments[] = {&plan};
    return cudaLaunchKernel(copy_kernel, dim3(thread_blocks), dim3(kThreadsPerBlock), arguments, 0, stream);
}

}  // namespace kvplug
