// One block owns one class, so no two blocks touch the same buffer and nothing is atomic.
#include "../selection.h"
#include "launch.cuh"

namespace bbda::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

__device__ bool is_mine(const Selection& s, int64_t i) {
  return i < s.batch && s.labels[i] == blockIdx.x && is_usable(s.losses[i], s.labels[i], s.classes);
}

__global__ void __launch_bounds__(kThreads) select_and_push_kernel(Selection s) {
  float* buffer = s.buffers + int64_t{blockIdx.x} * s.length;
  const int32_t rank = threshold_rank(*s.keep_rate, s.length);
  const int32_t cursor = ring_slot(s.cursors[blockIdx.x], s.length);

  int64_t total = 0;
  for (int64_t start = 0; start < s.batch; start += kThreads) {
    const int64_t i = start + threadIdx.x;
    const bool mine = is_mine(s, i);
    if (mine) {
      const float loss = s.losses[i];
      int32_t smaller = 0;
#pragma unroll 10
      for (int32_t slot = 0; slot < s.length; ++slot) smaller += buffer[slot] < loss;
      s.keep[i] = smaller < rank;
    } else if (blockIdx.x == 0 && i < s.batch && !is_usable(s.losses[i], s.labels[i], s.classes)) {
      s.keep[i] = false;  // no class owns this sample
    }
    total += __syncthreads_count(mine);
  }

  // A running count gives each sample its place in the class's queue.
  __shared__ int warp_counts[kWarps];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  for (int64_t start = 0, pushed = 0; pushed < total; start += kThreads) {
    const int64_t i = start + threadIdx.x;
    const bool mine = is_mine(s, i);
    const unsigned peers = __ballot_sync(kWholeWarp, mine);
    if (lane == 0) warp_counts[warp] = __popc(peers);
    __syncthreads();
    if (mine) {
      int64_t place = pushed + __popc(peers & ((1u << lane) - 1));
      for (int earlier = 0; earlier < warp; ++earlier) place += warp_counts[earlier];
      // Samples that later ones would overwrite are left out, so each slot has one writer.
      if (place >= total - s.length) buffer[ring_slot(cursor + place, s.length)] = s.losses[i];
    }
    pushed += __syncthreads_count(mine);
  }
  if (threadIdx.x == 0 && total > 0) s.cursors[blockIdx.x] = ring_slot(cursor + total, s.length);
}

}  // namespace

void select_and_push(const Selection& s, Queue queue) {
  launch(select_and_push_kernel, s.classes, kThreads, queue, s);
}

}  // namespace bbda::cuda
