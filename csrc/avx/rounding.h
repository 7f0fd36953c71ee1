// The arithmetic on either side of an 8-bit matrix product.
#pragma once

#include <utility>

#include "../transformer.h"
#include "integers.h"

namespace bbda::BBDA_INSTRUCTION_SET {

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

inline void mix_vectors(Floats (&group)[kVectorsInGroup]) {
  for (int distance = 1; distance < kVectorsInGroup; distance *= 2) {
    for (int v = 0; v < kVectorsInGroup; ++v) {
      if (v & distance) continue;
      const Floats first = group[v], second = group[v + distance];
      group[v] = first + second;
      group[v + distance] = first - second;
    }
  }
}

// Writes a token, smoothed and mixed, to `mixed`. Returns the step that takes its peak to 127.
inline float mix_token(const float* token, int64_t width, const float* smoothing, Floats* mixed) {
  Floats squares{};
  for (int64_t c = 0; c < width; c += kMixedChannels) {
    Floats group[kVectorsInGroup], largest{};
    for (int v = 0; v < kVectorsInGroup; ++v) {
      group[v] = mix_lanes(load(token + c + v * kLanes) * load(smoothing + c + v * kLanes));
    }
    mix_vectors(group);
    for (int v = 0; v < kVectorsInGroup; ++v) {
      mixed[c / kLanes + v] = group[v];
      largest = maximum(largest, group[v] * group[v]);
    }
    squares = maximum(squares, largest);
  }
  return std::sqrt(max_lane(squares) + 1e-24f) / 127;
}

inline void round_token(const Floats* mixed, int64_t width, float step, uint8_t* bytes) {
  const float scale = 1 / step;
  for (int64_t c = 0; c < width; c += kLanes) store(bytes + c, mixed[c / kLanes] * scale + 128);
}

// x Φ(x), within 0.0002. Φ - 1/2 is a minimax fit of an odd polynomial that reaches ±1/2 at ±4.
inline Floats gelu_of(Floats x) {
  constexpr float kFit[] = {2.25884962e-8f, -1.58884328e-6f, 4.77642424e-5f, -8.12191336e-4f,
                            8.76371205e-3f, -6.45544635e-2f, 0.397870306f};
  const Floats floored = maximum(splat(-4), x), clamped = minimum(splat(4), floored);
  Floats sum = splat(kFit[0]);
  for (int term = 1; term < 7; ++term) sum = sum * (clamped * clamped) + kFit[term];
  return floored * (sum * clamped + 0.5f);
}

// One vector of a product, scaled back by its token's step, with the layer's last steps applied.
inline Floats finished(Floats product, float step, const float* bias, bool gelu,
                       const float* residual_or_null) {
  Floats x = product * step + load(bias);
  if (gelu) x = gelu_of(x);
  return residual_or_null ? x + load(residual_or_null) : x;
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
