// The work on each token before and after an 8-bit matrix product.
#include <utility>
#include <vector>

#include "../transformer.h"
#include "integers.h"

namespace bbda::BBDA_INSTRUCTION_SET {
namespace {

constexpr int kVectorsInGroup = kMixedChannels / kLanes;

// One stage of the fast Hadamard transform: lanes Distance apart become their sum and difference.
template <int Distance, size_t... Lane>
Floats butterfly(Floats x, std::index_sequence<Lane...>) {
  return x * Floats{(Lane & Distance ? -1.0f : 1.0f)...} + Floats{x[Lane ^ Distance]...};
}

template <int Distance = 1>
Floats mix_lanes(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    return mix_lanes<2 * Distance>(butterfly<Distance>(x, std::make_index_sequence<kLanes>{}));
  }
}

void mix_vectors(Floats (&group)[kVectorsInGroup]) {
  for (int distance = 1; distance < kVectorsInGroup; distance *= 2) {
    for (int v = 0; v < kVectorsInGroup; ++v) {
      if (v & distance) continue;
      const Floats first = group[v], second = group[v + distance];
      group[v] = first + second;
      group[v + distance] = first - second;
    }
  }
}

// x Φ(x), within 0.0002. Φ - 1/2 is a minimax fit of an odd polynomial that reaches ±1/2 at ±4.
Floats gelu_of(Floats x) {
  constexpr float kFit[] = {2.25884962e-8f, -1.58884328e-6f, 4.77642424e-5f, -8.12191336e-4f,
                            8.76371205e-3f, -6.45544635e-2f, 0.397870306f};
  const Floats floored = maximum(splat(-4), x), clamped = minimum(splat(4), floored);
  Floats sum = splat(kFit[0]);
  for (int term = 1; term < 7; ++term) sum = sum * (clamped * clamped) + kFit[term];
  return floored * (sum * clamped + 0.5f);
}

}  // namespace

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
    const float* row = tokens.values + t * width;
    Floats squares{};
    for (int64_t c = 0; c < width; c += kMixedChannels) {
      Floats group[kVectorsInGroup], largest{};
      for (int v = 0; v < kVectorsInGroup; ++v) {
        group[v] = mix_lanes(load(row + c + v * kLanes) * load(smoothing + c + v * kLanes));
      }
      mix_vectors(group);
      for (int v = 0; v < kVectorsInGroup; ++v) {
        mixed[c / kLanes + v] = group[v];
        largest = maximum(largest, group[v] * group[v]);
      }
      squares = maximum(squares, largest);
    }
    steps[t] = std::sqrt(max_lane(squares) + 1e-24f) / 127;
    const float scale = 1 / steps[t];
    for (int64_t c = 0; c < width; c += kLanes) {
      store(bytes + t * width + c, mixed[c / kLanes] * scale + 128);
    }
  }
}

BBDA_FLATTEN void dequantise(Tokens tokens, const float* steps, const float* bias, bool gelu,
                             const float* residual) {
  for (int64_t t = 0; t < tokens.count; ++t) {
    const int64_t start = t * tokens.width;
    const float step = steps[t];
    for (int64_t c = 0; c < tokens.width; c += kLanes) {
      Floats x = load(tokens.values + start + c) * step + load(bias + c);
      if (gelu) x = gelu_of(x);
      if (residual) x += load(residual + start + c);
      store(tokens.values + start + c, x);
    }
  }
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
