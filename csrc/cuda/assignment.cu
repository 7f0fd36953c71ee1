// A warp reduces each row and a block reduces each strip of columns, both in a fixed order and
// without atomics, so the result is the same on every run. Each pass recomputes exp(x), which on a
// GPU is cheaper than reading it back.
#include "../assignment.h"
#include "launch.cuh"

namespace bbda::cuda {
namespace {

constexpr int kRowsPerBlock = 4;
constexpr int kRowThreads = kRowsPerBlock * kWarpSize;
constexpr int kStripWidth = 8;  // floats in one 32-byte memory sector
constexpr int kStripThreads = 1024;

__device__ float warp_sum(float value, int last_step = 1) {
  for (int step = kWarpSize / 2; step >= last_step; step /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

__device__ float warp_max(float value) {
  for (int step = kWarpSize / 2; step >= 1; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

// Adds up the threads whose index is equal modulo `width`. Threads below `width` get the sums.
__device__ float block_sum(float value, int width) {
  __shared__ float warp_sums[kStripThreads];
  warp_sums[threadIdx.x] = warp_sum(value, width);
  __syncthreads();
  float total = 0;
  if (threadIdx.x < width) {
    for (int t = threadIdx.x; t < kStripThreads; t += kWarpSize) total += warp_sums[t];
  }
  return total;
}

__device__ int64_t warp_row() {
  return int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
}

__device__ float logit_at(const Assignment& a, int64_t i, int64_t m, float peak) {
  return logit(a, a.similarities[i * a.columns + m], peak);
}

// Calls visit(column) for this lane's share of a row.
template <class Visit>
__device__ void for_each_column(const Assignment& a, Visit visit) {
#pragma unroll 4
  for (int64_t m = threadIdx.x % kWarpSize; m < a.columns; m += kWarpSize) visit(m);
}

// Sums term(logit, row summary) down this block's columns, then calls finish(column, sum).
template <class Term, class Finish>
__device__ void sum_strip(const Assignment& a, Term term, Finish finish) {
  const int64_t m = int64_t{blockIdx.x} * kStripWidth + threadIdx.x % kStripWidth;
  float sum = 0;
  if (m < a.columns) {
#pragma unroll 4
    for (int64_t i = threadIdx.x / kStripWidth; i < a.rows; i += kStripThreads / kStripWidth) {
      const RowSummary row = a.summaries[i];
      sum += term(logit_at(a, i, m, row.peak), row);
    }
  }
  sum = block_sum(sum, kStripWidth);
  if (threadIdx.x < kStripWidth && m < a.columns) finish(m, sum);
}

__global__ void summarise_p(Assignment a) {
  const int64_t i = warp_row();
  if (i >= a.rows) return;
  float peak = -INFINITY, total = 0;
  for_each_column(a, [&](int64_t m) { peak = fmaxf(peak, a.similarities[i * a.columns + m]); });
  peak = warp_max(peak);
  for_each_column(a, [&](int64_t m) { total += __expf(logit_at(a, i, m, peak)); });
  total = warp_sum(total);
  if (threadIdx.x % kWarpSize == 0) a.summaries[i] = {peak, 1.0f / total, 0, 0};
}

__global__ void __launch_bounds__(kStripThreads) sum_p(Assignment a) {
  sum_strip(
      a, [](float x, const RowSummary& row) { return __expf(x) * row.p_scale; },
      [&](int64_t m, float sum) { a.column_sums[m] = sum; });
}

__global__ void summarise_q(Assignment a) {
  const int64_t i = warp_row();
  if (i >= a.rows) return;
  const float peak = a.summaries[i].peak;
  float total = 0, logit_total = 0;
  for_each_column(a, [&](int64_t m) {
    const float x = logit_at(a, i, m, peak), weighted = __expf(x) * column_weight(a.column_sums[m]);
    total += weighted;
    logit_total += weighted * x;
  });
  total = warp_sum(total);
  logit_total = warp_sum(logit_total);
  if (threadIdx.x % kWarpSize == 0) {
    a.summaries[i].q_scale = 1.0f / total;
    a.summaries[i].mean_logit = logit_total / total;
  }
}

// The last block has no columns: it averages the rows' losses, which saves a launch.
__global__ void __launch_bounds__(kStripThreads) sum_slopes_and_loss(Assignment a, float* loss) {
  if (blockIdx.x + 1 < gridDim.x) {
    sum_strip(
        a, [](float x, const RowSummary& row) { return slope_share(x, __expf(x), row); },
        [&](int64_t m, float sum) {
          a.column_slopes[m] = column_slope(sum, a.column_sums[m], a.rows);
        });
    return;
  }
  float total = 0;
  for (int64_t i = threadIdx.x; i < a.rows; i += kStripThreads) {
    total -= logf(a.summaries[i].p_scale) + a.summaries[i].mean_logit;
  }
  total = block_sum(total, 1);
  if (threadIdx.x == 0) *loss = total / static_cast<float>(a.rows);
}

__global__ void write_gradient(Assignment a, Upstream upstream) {
  const int64_t i = warp_row();
  if (i >= a.rows) return;
  const RowSummary row = a.summaries[i];
  float dot = 0;
  for_each_column(a, [&](int64_t m) {
    dot += __expf(logit_at(a, i, m, row.peak)) * scaled_slope(a, upstream, m);
  });
  const GradientTerms terms = gradient_terms(a, row, *upstream.gradient, warp_sum(dot));
  for_each_column(a, [&](int64_t m) {
    const float x = logit_at(a, i, m, row.peak);
    a.gradient[i * a.columns + m] = similarity_gradient(
        x, __expf(x), column_weight(a.column_sums[m]), scaled_slope(a, upstream, m), terms);
  });
}

}  // namespace

void sum_columns(const Assignment& a, Queue queue) {
  launch(summarise_p, divide_up(a.rows, kRowsPerBlock), kRowThreads, queue, a);
  launch(sum_p, divide_up(a.columns, kStripWidth), kStripThreads, queue, a);
}

void cross_entropy(const Assignment& a, float* loss, Queue queue) {
  launch(summarise_q, divide_up(a.rows, kRowsPerBlock), kRowThreads, queue, a);
  launch(sum_slopes_and_loss, divide_up(a.columns, kStripWidth) + 1, kStripThreads, queue, a, loss);
}

void differentiate(const Assignment& a, const Upstream& upstream, Queue queue) {
  launch(write_gradient, divide_up(a.rows, kRowsPerBlock), kRowThreads, queue, a, upstream);
}

}  // namespace bbda::cuda
