// The work on each token before and after an 8-bit matrix product.
#include <vector>

#include "../transformer.h"
#include "rounding.h"

namespace bbda::BBDA_INSTRUCTION_SET {

void standardise(Tokens tokens, float epsilon, float* result) {
  const int64_t width = tokens.width;
  for (int64_t t = 0; t < tokens.count; ++t) {
    const float* row = tokens.values + t * width;
    Floats sums{}, squares{};
    for (int64_t c = 0; c < width; c += kLanes) sums += load(row + c);
    const float mean = sum_lanes(sums) / width;
    for (int64_t c = 0; c < width; c += kLanes) {
      const Floats centred = load(row + c) - mean;
      squares += centred * centred;
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
    for (int64_t c = 0; c < width; c += kLanes) {
      store(result + t * width + c, (load(row + c) - mean) * scale);
    }
  }
}

BBDA_FLATTEN void quantise(Tokens tokens, const float* smoothing, uint8_t* bytes, float* steps) {
  const int64_t width = tokens.width;
  std::vector<Floats> mixed(width / kLanes);
  for (int64_t t = 0; t < tokens.count; ++t) {
    steps[t] = mix_token(tokens.values + t * width, width, smoothing, mixed.data());
    round_token(mixed.data(), width, steps[t], bytes + t * width);
  }
}

BBDA_FLATTEN void dequantise(Tokens tokens, const float* steps, const float* bias, bool gelu,
                             const float* residual) {
  for (int64_t t = 0; t < tokens.count; ++t) {
    const int64_t start = t * tokens.width;
    const float step = steps[t];
    for (int64_t c = 0; c < tokens.width; c += kLanes) {
      float* values = tokens.values + start + c;
      store(values, finished(load(values), step, bias + c, gelu,
                             residual ? residual + start + c : nullptr));
    }
  }
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
