// The steps of a vision transformer that runs in 8-bit integers. They exist for AVX2 and AVX-512
// alone, and each runs on one thread.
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

// A whole 8-bit linear layer for AVX2. bbda/ops/linear.py packs its weights.
struct PackedLayer {
  const void* weights;
  const float *smoothing, *steps, *bias;
  int64_t outputs;
  float longest_run;  // of a token's integers
  bool gelu;
};

namespace avx2 {
void linear(Tokens, PackedLayer, const float* residual_or_null, float* result);
}

}  // namespace bbda
