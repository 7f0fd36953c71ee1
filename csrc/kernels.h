// What every back end implements. Python has checked shapes, types and contiguity already.
#pragma once

#include <cstdint>

namespace bbda {

struct Selection {
  const float* losses;     // (batch,)
  const int64_t* labels;   // (batch,)
  float* buffers;          // (classes, length), ring buffers of recent losses
  int32_t* cursors;        // (classes,), each ring's oldest slot
  const float* keep_rate;  // scalar, R
  bool* keep;              // (batch,), the result
  int64_t batch;
  int64_t classes;
  int32_t length;
};

// What one pass over a row leaves for the next. With x = (similarity - peak) / temperature:
struct RowSummary {
  float peak;        // the row's largest similarity
  float p_scale;     // p = p_scale * exp(x)
  float q_scale;     // q = q_scale * exp(x) * column weight
  float mean_logit;  // the mean of x under q
};

struct Assignment {
  const float* similarities;  // (rows, columns)
  float* gradient;            // (rows, columns), scratch space until the last pass fills it
  float* column_sums;         // (columns,), the sum of p over the rows
  float* column_slopes;       // (columns,), the derivative of the mean loss by column_sums
  RowSummary* summaries;      // (rows,)
  int64_t rows;
  int64_t columns;
  float inverse_temperature;
  // Logits are floored this far below the row's peak. That moves q by less than exp(-25), and
  // keeps every column sum positive and the arithmetic clear of slow subnormal numbers.
  float lowest_logit = -50;
};

struct Upstream {
  const float* gradient;       // scalar, the gradient that reaches the loss
  const float* global_slopes;  // (columns,), gradient * column_slopes summed over ranks, or null
};

// Where CUDA work is queued. The CPU kernels ignore it.
struct Queue {
  int device;
  void* stream;
};

struct Kernels {
  void (*select_and_push)(const Selection&, Queue);
  // The three passes of the prototype loss, in order. Ranks add up their columns between them.
  void (*sum_columns)(const Assignment&, Queue);
  void (*cross_entropy)(const Assignment&, float* loss, Queue);
  void (*differentiate)(const Assignment&, const Upstream&, Queue);
};

// csrc/cpu is compiled once for each instruction set, into a namespace of that name.
#define BBDA_DECLARE_BACK_END(name)                                                             \
  namespace name {                                                                              \
  void select_and_push(const Selection&, Queue);                                                \
  void sum_columns(const Assignment&, Queue);                                                   \
  void cross_entropy(const Assignment&, float* loss, Queue);                                    \
  void differentiate(const Assignment&, const Upstream&, Queue);                                \
  inline constexpr Kernels kernels{select_and_push, sum_columns, cross_entropy, differentiate}; \
  }

BBDA_DECLARE_BACK_END(portable)
BBDA_DECLARE_BACK_END(avx2)
BBDA_DECLARE_BACK_END(avx512)
BBDA_DECLARE_BACK_END(cuda)

}  // namespace bbda

// Arithmetic that the CPU and CUDA kernels share. It is static so that the linker cannot hand a
// copy compiled for one instruction set to another.
#ifdef __CUDACC__
#define BBDA_SHARED static inline __host__ __device__
#else
#define BBDA_SHARED static inline
#endif
