#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../kernels.h"

namespace bbda::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("bbda's CUDA kernels failed: ") +
                             cudaGetErrorString(status));
  }
}

inline int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }

// Queues a kernel on the tensors' device, which need not be the current one, and does not wait.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Queue queue,
            Parameters... arguments) {
  int current;
  check(cudaGetDevice(&current));
  if (current != queue.device) check(cudaSetDevice(queue.device));
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
      arguments...);
  const cudaError_t status = cudaGetLastError();
  if (current != queue.device) check(cudaSetDevice(current));
  check(status);
}

}  // namespace bbda::cuda
