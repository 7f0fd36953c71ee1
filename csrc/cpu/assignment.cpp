// Each pass recomputes exp(x) for a row while it is in the first-level cache, which costs less
// than keeping a matrix of it in memory.
#include "../assignment.h"

#include <vector>

#include "simd.h"

namespace bbda::BBDA_INSTRUCTION_SET {
namespace {

// Rows are cut into this many blocks whatever the number of threads, and the blocks' sums are
// added in order, so the result does not depend on the number of threads.
constexpr int kBlocks = 16;
constexpr int64_t kElementsWorthThreads = 1 << 15;

// One value a column, padded with zeros to whole vectors.
using Columns = std::vector<Floats>;

int64_t vectors_in_row(const Assignment& a) { return (a.columns + kLanes - 1) / kLanes; }

template <class Value>
Columns make_columns(const Assignment& a, Value value) {
  Columns columns(vectors_in_row(a));
  auto* floats = reinterpret_cast<float*>(columns.data());
  for (int64_t m = 0; m < a.columns; ++m) floats[m] = value(m);
  return columns;
}

Columns column_weights(const Assignment& a) {
  return make_columns(a, [&](int64_t m) { return column_weight(a.column_sums[m]); });
}

// Calls visit(row, scratch for one row, running column totals) on every row.
template <class Visit>
void for_each_row(const Assignment& a, float* column_totals, Visit visit) {
  const int64_t width = vectors_in_row(a);
  const int blocks = a.rows * a.columns < kElementsWorthThreads ? 1 : kBlocks;
  Columns storage(2 * blocks * width);
#pragma omp parallel for schedule(static) if (blocks > 1)
  for (int block = 0; block < blocks; ++block) {
    Floats* totals = &storage[2 * block * width];
    const int64_t end = a.rows * (block + 1) / blocks;
    for (int64_t i = a.rows * block / blocks; i < end; ++i) visit(i, totals + width, totals);
  }
  if (!column_totals) return;
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    Floats total{};
    for (int block = 0; block < blocks; ++block) total += storage[2 * block * width + v];
    store(column_totals + v * kLanes, lanes, total);
  });
}

// Calls visit(vector's index, lanes in use, logits) along row i.
template <class Visit>
void for_each_logit(const Assignment& a, int64_t i, Visit visit) {
  const float* row = a.similarities + i * a.columns;
  const float peak = a.summaries[i].peak, inverse_temperature = a.inverse_temperature;
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    visit(v, lanes, logit(load(row + v * kLanes, lanes, -INFINITY), peak, inverse_temperature));
  });
}

}  // namespace

void sum_columns(const Assignment& a, Queue) {
  const int64_t width = vectors_in_row(a);
  for_each_row(a, a.column_sums, [&](int64_t i, Floats* exps, Floats* sums) {
    const float* row = a.similarities + i * a.columns;
    Floats peak = splat(-INFINITY), total{};
    for_each_vector(a.columns, [&](int64_t v, int lanes) {
      peak = maximum(peak, load(row + v * kLanes, lanes, -INFINITY));
    });
    a.summaries[i].peak = max_lane(peak);
    for_each_logit(a, i, [&](int64_t v, int, Floats x) { total += exps[v] = exp_nonpositive(x); });
    const float p_scale = a.summaries[i].p_scale = 1.0f / sum_lanes(total);
    for (int64_t v = 0; v < width; ++v) sums[v] += exps[v] * p_scale;
  });
}

void cross_entropy(const Assignment& a, float* loss, Queue) {
  const Columns weights = column_weights(a);
  for_each_row(a, a.column_slopes, [&, w = weights.data()](int64_t i, Floats* exps, Floats* shares) {
    Floats total{}, logit_total{};
    for_each_logit(a, i, [&](int64_t v, int, Floats x) {
      const Floats weighted = (exps[v] = exp_nonpositive(x)) * w[v];
      total += weighted;
      logit_total += weighted * x;
    });
    RowSummary row = a.summaries[i];
    row.q_scale = 1.0f / sum_lanes(total);
    row.mean_logit = sum_lanes(logit_total) * row.q_scale;
    a.summaries[i] = row;
    for_each_logit(a, i, [&](int64_t v, int, Floats x) { shares[v] += slope_share(x, exps[v], row); });
  });
  for (int64_t m = 0; m < a.columns; ++m) {
    a.column_slopes[m] = column_slope(a.column_slopes[m], a.column_sums[m], a.rows);
  }
  double total = 0;
  for (int64_t i = 0; i < a.rows; ++i) total += row_loss(a.summaries[i]);
  *loss = static_cast<float>(total / a.rows);
}

void differentiate(const Assignment& a, const AssignmentGradient& g, Queue) {
  const Columns weights = column_weights(a);
  const Columns slopes = make_columns(a, [&](int64_t m) { return scaled_slope(a, g, m); });
  for_each_row(a, nullptr, [&, w = weights.data(), s = slopes.data()](int64_t i, Floats* exps, Floats*) {
    Floats dot{};
    for_each_logit(a, i, [&](int64_t v, int, Floats x) { dot += (exps[v] = exp_nonpositive(x)) * s[v]; });
    const GradientTerms terms = gradient_terms(a, a.summaries[i], *g.upstream, sum_lanes(dot));
    float* result = g.result + i * a.columns;
    for_each_logit(a, i, [&](int64_t v, int lanes, Floats x) {
      store(result + v * kLanes, lanes, similarity_gradient(x, exps[v], w[v], s[v], terms));
    });
  });
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
