// The steps of a vision transformer that lie between its 8-bit matrix products. They exist for
// AVX2 and AVX-512 alone, and each runs on one thread.
#pragma once

#include <cstdint>

namespace bbda {

constexpr int kMixedChannels = 32;
constexpr int kHeadWidth = 64;

struct Tokens {
  float* values;  // (count, width), contiguous
  int64_t count;
  int64_t width;  // a multiple of kMixedChannels
};

// bbda/ops/transformer.py says what each computes.
struct TransformerKernels {
  void (*standardise)(Tokens, float epsilon, float* result);
  void (*quantise)(Tokens, const float* smoothing, uint8_t* bytes, float* steps);
  void (*dequantise)(Tokens, const float* steps, const float* bias, bool gelu,
                     const float* residual_or_null);
  void (*attend)(Tokens, int64_t query_count, float* result);
};

#define BBDA_DECLARE_TRANSFORMER(name)                                                        \
  namespace name {                                                                            \
  void standardise(Tokens, float, float*);                                                    \
  void quantise(Tokens, const float*, uint8_t*, float*);                                      \
  void dequantise(Tokens, const float*, const float*, bool, const float*);                    \
  void attend(Tokens, int64_t, float*);                                                       \
  inline constexpr TransformerKernels transformer{standardise, quantise, dequantise, attend}; \
  }

BBDA_DECLARE_TRANSFORMER(avx2)
BBDA_DECLARE_TRANSFORMER(avx512)

}  // namespace bbda
