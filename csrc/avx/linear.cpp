// An 8-bit linear layer for processors without VNNI. They multiply bytes into 16-bit sums, and
// widening each of those costs as much again. Here a sum is widened only after a run of 16
// products. bbda/ops/linear.py says why it cannot overflow.
#include <algorithm>
#include <vector>

#include "../transformer.h"
#include "rounding.h"

namespace bbda::avx2 {
namespace {

// A tile's 12 sums, 2 vectors of weights, one of inputs and one product fill the 16 registers.
constexpr int kTokens = 6, kVectors = 2;
// A row is cut into parts, and a run takes two neighbouring channels from each.
constexpr int kParts = 8;
constexpr int kChannelsInLane = 4;  // two runs' pairs, which one instruction multiplies

struct TokenBlock {
  int32_t lanes[kParts][kTokens];
};

struct WeightBlock {
  __m256i starts[kVectors];  // cancel the inputs' zero point, modulo 2^16
  __m256i lanes[kParts][kVectors];
};

float longest_run(const Floats* mixed, int64_t width) {
  const int64_t vectors = width / kParts / kLanes;
  Floats longest{};
  for (int64_t v = 0; v < vectors; ++v) {
    Floats squares{};
    for (int p = 0; p < kParts; ++p) squares += mixed[p * vectors + v] * mixed[p * vectors + v];
    longest = maximum(longest, _mm256_hadd_ps(squares, squares));
  }
  return std::sqrt(max_lane(longest));
}

// Rounds a token into its position in a tile's blocks, where `multiply` reads it.
struct Packer {
  explicit Packer(int64_t width) : mixed(width / kLanes), lanes(width / kChannelsInLane) {}

  // Returns the token's step.
  BBDA_FLATTEN float pack(const float* token, const PackedLayer& layer, TokenBlock* blocks,
                          int position) {
    const int64_t width = mixed.size() * kLanes, count = lanes.size() / kParts;
    float step = mix_token(token, width, layer.smoothing, mixed.data());
    step = std::max(step, longest_run(mixed.data(), width) / layer.longest_run);
    round_token(mixed.data(), width, step, reinterpret_cast<uint8_t*>(lanes.data()));
    for (int64_t b = 0; b < count; ++b) {
      for (int p = 0; p < kParts; ++p) blocks[b].lanes[p][position] = lanes[p * count + b];
    }
    return step;
  }

  std::vector<Floats> mixed;
  std::vector<int32_t> lanes;
};

__attribute__((noinline)) void multiply(const TokenBlock* tokens, const WeightBlock* weights,
                                        int64_t count, Ints (&sums)[kTokens][kVectors]) {
  for (int64_t b = 0; b < count; ++b) {
    __m256i runs[kTokens][kVectors];
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kVectors; ++v) runs[t][v] = weights[b].starts[v];
    }
#pragma GCC unroll 8
    for (int p = 0; p < kParts; ++p) {
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const __m256i inputs = _mm256_set1_epi32(tokens[b].lanes[p][t]);
        for (int v = 0; v < kVectors; ++v) {
          const __m256i products = _mm256_maddubs_epi16(inputs, weights[b].lanes[p][v]);
          runs[t][v] = _mm256_add_epi16(runs[t][v], products);
          // Otherwise the compiler reorders the additions, and runs out of registers.
          asm volatile("" : "+x"(runs[t][v]));
        }
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kVectors; ++v) {
        sums[t][v] += dot_pairs(Ints(runs[t][v]), Ints(_mm256_set1_epi16(1)));
      }
    }
  }
}

}  // namespace

void linear(Tokens tokens, PackedLayer layer, const float* residual, float* result) {
  const int64_t count = tokens.width / (kParts * kChannelsInLane);
  std::vector<TokenBlock> blocks((tokens.count + kTokens - 1) / kTokens * count);
  std::vector<float> steps(tokens.count);
  Packer packer(tokens.width);
  for (int64_t t = 0; t < tokens.count; ++t) {
    steps[t] = packer.pack(tokens.values + t * tokens.width, layer, &blocks[t / kTokens * count],
                           t % kTokens);
  }

  const auto* weights = static_cast<const WeightBlock*>(layer.weights);
  for (int64_t column = 0; column < layer.outputs; column += kVectors * kLanes, weights += count) {
    for (int64_t first = 0; first < tokens.count; first += kTokens) {
      Ints sums[kTokens][kVectors]{};
      multiply(&blocks[first / kTokens * count], weights, count, sums);
      for (int64_t t = first; t < std::min(first + kTokens, tokens.count); ++t) {
        for (int v = 0; v < kVectors; ++v) {
          const int64_t c = column + v * kLanes, at = t * layer.outputs + c;
          const Floats product = __builtin_convertvector(sums[t - first][v], Floats);
          store(result + at, finished(product * load(layer.steps + c), steps[t], layer.bias + c,
                                      layer.gelu, residual ? residual + at : nullptr));
        }
      }
    }
  }
}

}  // namespace bbda::avx2
