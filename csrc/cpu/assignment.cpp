// Each pass recomputes exp(x) for a row while it is in the first-level cache, which costs less
// than keeping a matrix of it in memory.
#include "../assignment.h"

#include <type_traits>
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

// A thread's working memory.
struct Scratch {
  Floats* logits;         // of the current row
  Floats* exps;           // of those logits
  Floats* column_totals;  // over the rows of the block so far
};

// Calls visit(row, scratch) on every row, then adds up the blocks' column totals.
template <class Visit>
void for_each_row(const Assignment& a, float* column_totals, Visit visit) {
  const int64_t width = vectors_in_row(a);
  const int blocks = a.rows * a.columns < kElementsWorthThreads ? 1 : kBlocks;
  Columns totals(blocks * width);
#pragma omp parallel if (blocks > 1)
  {
    Columns row(2 * width);
#pragma omp for schedule(static) nowait
    for (int block = 0; block < blocks; ++block) {
      const Scratch scratch{&row[0], &row[width], &totals[block * width]};
      const int64_t end = a.rows * (block + 1) / blocks;
      for (int64_t i = a.rows * block / blocks; i < end; ++i) visit(i, scratch);
    }
  }
  if (!column_totals) return;
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    Floats total{};
    for (int block = 0; block < blocks; ++block) total += totals[block * width + v];
    store(column_totals + v * kLanes, lanes, total);
  });
}

// Calls visit(vector's index, logits, their exps) along row i.
template <class Visit>
inline void for_each_exp(const Assignment a, int64_t i, Visit visit) {
  const int64_t columns = a.columns, whole = columns / kLanes;
  const float* row = a.similarities + i * columns;
  const float peak = a.summaries[i].peak;
  const int64_t to_next_row = i + 1 < a.rows ? columns : 0;
  int64_t v = 0;
  const auto take = [&](auto group, int lanes) {
    constexpr int kGroup = decltype(group)::value;
    Floats x[kGroup], exp_x[kGroup];
    for (int n = 0; n < kGroup; ++n) {
      const float* from = row + (v + n) * kLanes;
      prefetch(from + to_next_row);
      x[n] = logit(a, load(from, lanes, -INFINITY), peak);
    }
    exp_nonpositive(x, exp_x);
    for (int n = 0; n < kGroup; ++n) visit(v++, x[n], exp_x[n]);
  };
  while (v + 4 <= whole) take(std::integral_constant<int, 4>{}, kLanes);
  while (v < whole) take(std::integral_constant<int, 1>{}, kLanes);
  if (columns % kLanes) take(std::integral_constant<int, 1>{}, static_cast<int>(columns % kLanes));
}

}  // namespace

void sum_columns(const Assignment& a, Queue) {
  for_each_row(a, a.column_sums, [a](int64_t i, Scratch scratch) {
    const float* row = a.similarities + i * a.columns;
    Floats peak = splat(-INFINITY), total{};
    for_each_vector(a.columns, [&](int64_t v, int lanes) {
      peak = maximum(peak, load(row + v * kLanes, lanes, -INFINITY));
    });
    a.summaries[i].peak = max_lane(peak);
    for_each_exp(a, i, [&](int64_t v, Floats, Floats exp_x) { total += scratch.exps[v] = exp_x; });
    const float p_scale = a.summaries[i].p_scale = 1.0f / sum_lanes(total);
    for (int64_t v = 0, width = vectors_in_row(a); v < width; ++v) {
      scratch.column_totals[v] += scratch.exps[v] * p_scale;
    }
  });
}

void cross_entropy(const Assignment& a, float* loss, Queue) {
  const Columns weights = column_weights(a);
  for_each_row(a, a.column_slopes, [a, w = weights.data()](int64_t i, Scratch scratch) {
    Floats total{}, logit_total{};
    for_each_exp(a, i, [&, w](int64_t v, Floats x, Floats exp_x) {
      const Floats weighted = exp_x * w[v];
      total += weighted;
      logit_total += weighted * x;
      scratch.logits[v] = x;
      scratch.exps[v] = exp_x;
    });
    RowSummary row = a.summaries[i];
    row.q_scale = 1.0f / sum_lanes(total);
    row.mean_logit = sum_lanes(logit_total) * row.q_scale;
    a.summaries[i] = row;
    for (int64_t v = 0, width = vectors_in_row(a); v < width; ++v) {
      scratch.column_totals[v] += slope_share(scratch.logits[v], scratch.exps[v], row);
    }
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
  for_each_row(a, nullptr, [a, g, w = weights.data(), s = slopes.data()](int64_t i, Scratch scratch) {
    Floats dot{};
    for_each_exp(a, i, [&, s](int64_t v, Floats x, Floats exp_x) {
      dot += exp_x * s[v];
      scratch.logits[v] = x;
      scratch.exps[v] = exp_x;
    });
    const GradientTerms terms = gradient_terms(a, a.summaries[i], *g.upstream, sum_lanes(dot));
    float* result = g.result + i * a.columns;
    for_each_vector(a.columns, [=](int64_t v, int lanes) {
      store(result + v * kLanes, lanes, similarity_gradient(scratch.logits[v], scratch.exps[v], w[v], s[v], terms));
    });
  });
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
