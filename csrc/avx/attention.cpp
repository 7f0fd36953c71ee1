// softmax(Q Kᵀ) V in 16-bit integers, which x86 multiplies twice as fast as floats. A few queries
// at a time go through both products, so their scores never leave the cache.
#include <algorithm>
#include <vector>

#include "../transformer.h"
#include "integers.h"

namespace bbda::BBDA_INSTRUCTION_SET {
namespace {

constexpr int kQueries = kLanes / 2;  // as many as leave their sums in registers
constexpr float kLargest = 32767;
constexpr float kLowestLogit = -30;

int64_t round_up(int64_t size, int64_t multiple) {
  return (size - 1 + multiple) / multiple * multiple;
}

// Writes one head's rows as `integers` (count, kHeadWidth), and returns the value of 1 in them.
// No row gets a length over 2^15, so the dot product of any two fits in 32 bits.
float round_head(const float* head, int64_t count, int64_t stride, int16_t* integers) {
  float longest = 1e-24f;
  for (int64_t t = 0; t < count; ++t) {
    Floats squares{};
    for (int c = 0; c < kHeadWidth; c += kLanes) {
      const Floats x = load(head + t * stride + c);
      squares += x * x;
    }
    longest = std::max(longest, sum_lanes(squares));
  }
  const float scale = kLargest / std::sqrt(longest);
  for (int64_t t = 0; t < count; ++t) {
    for (int c = 0; c < kHeadWidth; c += kLanes) {
      store(integers + t * kHeadWidth + c, load(head + t * stride + c) * scale);
    }
  }
  return 1 / scale;
}

// A matrix of 16-bit integers on the right of a product. A lane holds two rows of one column.
struct PairedRows {
  PairedRows(int64_t rows, int64_t columns)
      : pairs(rows / 2), vectors(columns / kLanes), lanes(pairs * vectors) {}

  void* at(int64_t pair, int64_t column) {
    return reinterpret_cast<int32_t*>(lanes.data()) + pair * vectors * kLanes + column;
  }

  int64_t pairs, vectors;
  std::vector<Ints> lanes;
};

// Vectors `first` to `first + N` of each row of the product.
template <int N>
void multiply_columns(const int16_t* left, const PairedRows& right, int64_t first, float scale,
                      Floats* product) {
  Ints sums[kQueries][N]{};
  for (int64_t pair = 0; pair < right.pairs; ++pair) {
    const Ints* columns = &right.lanes[pair * right.vectors + first];
#pragma GCC unroll 8
    for (int q = 0; q < kQueries; ++q) {
      int32_t both;
      std::memcpy(&both, left + 2 * (q * right.pairs + pair), sizeof both);
      for (int n = 0; n < N; ++n) sums[q][n] += dot_pairs(Ints{} + both, columns[n]);
    }
  }
#pragma GCC unroll 8
  for (int q = 0; q < kQueries; ++q) {
    for (int n = 0; n < N; ++n) {
      product[q * right.vectors + first + n] = __builtin_convertvector(sums[q][n], Floats) * scale;
    }
  }
}

// scale * left (kQueries, rows) * right (rows, columns)
void multiply(const int16_t* left, const PairedRows& right, float scale, Floats* product) {
  int64_t v = 0;
  for (; v + 2 <= right.vectors; v += 2) multiply_columns<2>(left, right, v, scale, product);
  if (v < right.vectors) multiply_columns<1>(left, right, v, scale, product);
}

// From scores (kQueries, vectors), which it overwrites, to weights that add up to kLargest.
// `padding` is 0 in the lanes of the last vector that are real keys, and -∞ in the others.
void softmax(Floats* scores, int64_t vectors, Floats padding, int16_t* weights) {
  Floats peaks[kQueries], totals[kQueries]{};
  for (int q = 0; q < kQueries; ++q) peaks[q] = scores[(q + 1) * vectors - 1] += padding;
  for (int64_t v = 0; v < vectors; ++v) {
    for (int q = 0; q < kQueries; ++q) peaks[q] = maximum(peaks[q], scores[q * vectors + v]);
  }
  for (int q = 0; q < kQueries; ++q) peaks[q] = splat(max_lane(peaks[q]));
  for (int64_t v = 0; v < vectors; ++v) {
    Floats logits[kQueries], exps[kQueries];
    for (int q = 0; q < kQueries; ++q) {
      logits[q] = maximum(scores[q * vectors + v] - peaks[q], splat(kLowestLogit));
    }
    exp_nonpositive(logits, exps);
    for (int q = 0; q < kQueries; ++q) totals[q] += scores[q * vectors + v] = exps[q];
  }
  for (int q = 0; q < kQueries; ++q) {
    const float scale = kLargest / sum_lanes(totals[q]);
    for (int64_t v = q * vectors; v < (q + 1) * vectors; ++v) {
      store(weights + v * kLanes, scores[v] * scale);
    }
  }
}

}  // namespace

BBDA_FLATTEN void attend(Tokens tokens, int64_t query_count, float* result) {
  const int64_t width = tokens.width / 3, padded = round_up(tokens.count, kLanes);
  std::vector<int16_t> rows(padded * kHeadWidth), queries(rows.size()), weights(kQueries * padded);
  std::vector<Floats> scores(kQueries * padded / kLanes);
  PairedRows keys(kHeadWidth, padded), values(padded, kHeadWidth);
  const float zeros[kLanes]{};
  const Floats padding = load(zeros, kLanes - (padded - tokens.count), -INFINITY);

  for (int64_t channel = 0; channel < width; channel += kHeadWidth) {
    const float* head = tokens.values + channel;
    const float query_step = round_head(head, query_count, tokens.width, queries.data());
    const float key_step = round_head(head + width, tokens.count, tokens.width, rows.data());
    for (int64_t pair = 0; pair < kHeadWidth / 2; ++pair) {
      auto* paired = static_cast<char*>(keys.at(pair, 0));
      for (int64_t t = 0; t < padded; ++t)
        std::memcpy(paired + 4 * t, &rows[t * kHeadWidth + 2 * pair], 4);
    }
    const float value_step = round_head(head + 2 * width, tokens.count, tokens.width, rows.data());
    for (int64_t pair = 0; pair < padded / 2; ++pair) {
      int16_t paired[kHeadWidth][2];
      for (int c = 0; c < kHeadWidth; ++c) {
        for (int half = 0; half < 2; ++half)
          paired[c][half] = rows[(2 * pair + half) * kHeadWidth + c];
      }
      std::memcpy(values.at(pair, 0), paired, sizeof paired);
    }

    for (int64_t first = 0; first < query_count; first += kQueries) {
      Floats mixed[kQueries][kHeadWidth / kLanes];
      multiply(&queries[first * kHeadWidth], keys, query_step * key_step, scores.data());
      softmax(scores.data(), keys.vectors, padding, weights.data());
      multiply(weights.data(), values, value_step / kLargest, mixed[0]);
      for (int64_t q = 0; q < kQueries && first + q < query_count; ++q) {
        std::memcpy(result + (first + q) * width + channel, mixed[q], sizeof mixed[q]);
      }
    }
  }
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
