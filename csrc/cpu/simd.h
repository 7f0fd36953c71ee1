// A vector of floats as wide as the instruction set that this file is being compiled for.
// GCC and Clang map it to AVX-512, AVX2, SSE2 or NEON; other compilers get one lane.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifndef BBDA_INSTRUCTION_SET
#define BBDA_INSTRUCTION_SET portable
#endif

namespace bbda::BBDA_INSTRUCTION_SET {

#if !defined(__GNUC__)
constexpr int kLanes = 1;
using Floats = float;
using Bits = uint32_t;
#define BBDA_FLATTEN
#else
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
// Inlines all that a function calls, so that its vectors stay in registers.
#define BBDA_FLATTEN __attribute__((flatten))
#endif

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
inline Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

#if defined(__AVX2__) && defined(__GNUC__) && !defined(__AVX512F__)
inline __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Reads `count` floats and no further; the other lanes take `padding`.
inline Floats load(const float* from, int count, float padding) {
  Floats values = splat(padding);
  if (count == kLanes) {
    std::memcpy(&values, from, sizeof values);
    return values;
  }
#if defined(__AVX512F__) && defined(__GNUC__)
  return _mm512_mask_loadu_ps(values, (1 << count) - 1, from);
#elif defined(__AVX2__) && defined(__GNUC__)
  const __m256i mask = first_lanes(count);
  return _mm256_blendv_ps(values, _mm256_maskload_ps(from, mask), _mm256_castsi256_ps(mask));
#else
  std::memcpy(&values, from, count * sizeof(float));
  return values;
#endif
}

inline void store(float* to, int count, Floats values) {
#if defined(__AVX512F__) && defined(__GNUC__)
  _mm512_mask_storeu_ps(to, (1 << count) - 1, values);
#else
  std::memcpy(to, &values, count * sizeof(float));
#endif
}

// Only a hint, so the index may lie past the end of the array.
inline void prefetch([[maybe_unused]] const float* array, [[maybe_unused]] int64_t index) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + 4 * index), 0, 2);
#endif
}

// Calls visit(vector's index, lanes in use) across `size` floats. Only the last may be partial.
template <class Visit>
inline void for_each_vector(int64_t size, Visit visit) {
  const int64_t whole = size / kLanes;
  for (int64_t v = 0; v < whole; ++v) visit(v, kLanes);
  if (size % kLanes) visit(whole, static_cast<int>(size % kLanes));
}

// Folds the lanes into one by halves.
template <class Combine>
inline float reduce(Floats values, Combine combine) {
#ifdef __GNUC__
  using Four = float __attribute__((vector_size(16)));
  struct Groups {
    Four of[kLanes / 4];
  } groups = bit_cast<Groups>(values);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int g = 0; g < half; ++g) groups.of[g] = combine(groups.of[g], groups.of[g + half]);
  }
  Four four = groups.of[0];
  four = combine(four, Four{four[2], four[3], four[0], four[1]});
  return combine(four[0], four[1]);
#else
  return values;
#endif
}

inline float sum_lanes(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

inline float max_lane(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

// exp(x) for -87 < x <= 0, as 2^n * 2^f with n whole and |f| <= 1/2. Each step is taken on N
// vectors in turn, because one vector's chain of dependent steps leaves most of the core idle.
template <int N>
inline void exp_nonpositive(const Floats (&x)[N], Floats (&result)[N]) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves n in the low bits of the sum
  // A minimax fit of 2^f, highest power first, with a relative error below 1e-7.
  constexpr float kFit[] = {0.00132647f, 0.00967152f, 0.05550734f, 0.24022242f, 0.69314698f, 1.0f};
  Floats rounded[N], f[N];
  for (int n = 0; n < N; ++n) rounded[n] = x[n] * kLog2E + kRounder;
  for (int n = 0; n < N; ++n) f[n] = x[n] * kLog2E - (rounded[n] - kRounder);
  for (int n = 0; n < N; ++n) result[n] = splat(kFit[0]);
  for (int term = 1; term < 6; ++term) {
    for (int n = 0; n < N; ++n) result[n] = result[n] * f[n] + kFit[term];
  }
  for (int n = 0; n < N; ++n) {
    result[n] = bit_cast<Floats>(bit_cast<Bits>(result[n]) + (bit_cast<Bits>(rounded[n]) << 23));
  }
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
