// The first pass leaves exp(x) in the gradient's memory and the last overwrites it, so there is
// one exp an element and no other matrix.
#include "../assignment.h"

#include <vector>

#include "simd.h"

namespace bbda::BBDA_INSTRUCTION_SET {
namespace {

// Rows are cut into this many blocks whatever the number of threads, and the blocks' sums are
// added in order, so the result does not depend on the number of threads.
constexpr int kBlocks = 16;
constexpr int64_t kElementsWorthThreads = 1 << 15;

// Rows are taken a few at a time: their independent arithmetic hides each other's latency.
constexpr int kTileRows = 4;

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

// R consecutive rows. Vector v of row r has `lanes` floats in use.
template <int R>
struct Tile {
  Assignment a;
  int64_t first_row;

  RowSummary& summary(int r) const { return a.summaries[first_row + r]; }
  int64_t offset(int r, int64_t v) const { return (first_row + r) * a.columns + v * kLanes; }
  Floats similarities(int r, int64_t v, int lanes) const {
    return load(a.similarities + offset(r, v), lanes, -INFINITY);
  }
  Floats exps(int r, int64_t v, int lanes) const {
    return load(a.gradient + offset(r, v), lanes, 0);
  }
  void write(int r, int64_t v, int lanes, Floats values) const {
    store(a.gradient + offset(r, v), lanes, values);
  }
  // Called along a row in each pass's busiest loop, it has the next tile in cache in good time.
  void fetch_next(int64_t v) const {
    for (int r = 0; r < R; ++r) {
      const int64_t ahead = offset(R, R * v + r);
      prefetch(a.similarities, ahead);
      prefetch(a.gradient, ahead);
    }
  }
};

// Calls visit(tile, the block's running column totals) on every row, then adds up the blocks.
template <class Visit>
void for_each_tile(const Assignment& a, float* column_totals, Visit visit) {
  const int64_t width = column_totals ? vectors_in_row(a) : 0;
  const int blocks = a.rows * a.columns < kElementsWorthThreads ? 1 : kBlocks;
  Columns totals(blocks * width);
  const auto visit_block = [&](int block) {
    const int64_t end = a.rows * (block + 1) / blocks;
    int64_t i = a.rows * block / blocks;
    Floats* mine = totals.data() + block * width;
    for (; i + kTileRows <= end; i += kTileRows) visit(Tile<kTileRows>{a, i}, mine);
    for (; i < end; ++i) visit(Tile<1>{a, i}, mine);
  };
  if (blocks == 1) {
    visit_block(0);  // even an inactive parallel region costs a system call
  } else {
#pragma omp parallel for schedule(static)
    for (int block = 0; block < blocks; ++block) visit_block(block);
  }
  if (!column_totals) return;
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    Floats total{};
    for (int block = 0; block < blocks; ++block) total += totals[block * width + v];
    store(column_totals + v * kLanes, lanes, total);
  });
}

template <int R>
BBDA_FLATTEN void add_p(const Tile<R> tile, Floats* sums) {
  const Assignment& a = tile.a;
  Floats peaks[R], totals[R]{};
  RowSummary rows[R]{};
  for (int r = 0; r < R; ++r) peaks[r] = splat(-INFINITY);
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    for (int r = 0; r < R; ++r) peaks[r] = maximum(peaks[r], tile.similarities(r, v, lanes));
  });
  for (int r = 0; r < R; ++r) rows[r].peak = max_lane(peaks[r]);
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    tile.fetch_next(v);
    Floats x[R], exps[R];
    for (int r = 0; r < R; ++r) x[r] = logit(a, tile.similarities(r, v, lanes), rows[r].peak);
    exp_nonpositive(x, exps);
    for (int r = 0; r < R; ++r) {
      totals[r] += exps[r];
      tile.write(r, v, lanes, exps[r]);
    }
  });
  for (int r = 0; r < R; ++r) {
    rows[r].p_scale = 1.0f / sum_lanes(totals[r]);
    tile.summary(r) = rows[r];
  }
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    Floats sum = sums[v];
    for (int r = 0; r < R; ++r) sum += tile.exps(r, v, lanes) * rows[r].p_scale;
    sums[v] = sum;
  });
}

template <int R>
BBDA_FLATTEN void add_slope_shares(const Tile<R> tile, const Floats* weights, Floats* shares) {
  const Assignment& a = tile.a;
  Floats totals[R]{}, logit_totals[R]{};
  RowSummary rows[R];
  for (int r = 0; r < R; ++r) rows[r] = tile.summary(r);
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    for (int r = 0; r < R; ++r) {
      const Floats weighted = tile.exps(r, v, lanes) * weights[v];
      totals[r] += weighted;
      logit_totals[r] += weighted * logit(a, tile.similarities(r, v, lanes), rows[r].peak);
    }
  });
  for (int r = 0; r < R; ++r) {
    rows[r].q_scale = 1.0f / sum_lanes(totals[r]);
    rows[r].mean_logit = sum_lanes(logit_totals[r]) * rows[r].q_scale;
    tile.summary(r) = rows[r];
  }
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    tile.fetch_next(v);
    Floats sum = shares[v];
    for (int r = 0; r < R; ++r) {
      const Floats x = logit(a, tile.similarities(r, v, lanes), rows[r].peak);
      sum += slope_share(x, tile.exps(r, v, lanes), rows[r]);
    }
    shares[v] = sum;
  });
}

template <int R>
BBDA_FLATTEN void write_gradient(const Tile<R> tile, const Floats* weights, const Floats* slopes,
                                 float upstream) {
  const Assignment& a = tile.a;
  Floats dots[R]{};
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    for (int r = 0; r < R; ++r) dots[r] += tile.exps(r, v, lanes) * slopes[v];
  });
  GradientTerms terms[R];
  float peaks[R];
  for (int r = 0; r < R; ++r) {
    terms[r] = gradient_terms(a, tile.summary(r), upstream, sum_lanes(dots[r]));
    peaks[r] = tile.summary(r).peak;
  }
  for_each_vector(a.columns, [&](int64_t v, int lanes) {
    tile.fetch_next(v);
    const Floats weight = weights[v], slope = slopes[v];
    for (int r = 0; r < R; ++r) {
      const Floats x = logit(a, tile.similarities(r, v, lanes), peaks[r]);
      tile.write(r, v, lanes,
                 similarity_gradient(x, tile.exps(r, v, lanes), weight, slope, terms[r]));
    }
  });
}

}  // namespace

void sum_columns(const Assignment& a, Queue) {
  for_each_tile(a, a.column_sums, [](auto tile, Floats* sums) { add_p(tile, sums); });
}

void cross_entropy(const Assignment& a, float* loss, Queue) {
  const Columns weights = column_weights(a);
  for_each_tile(a, a.column_slopes,
                [&](auto tile, Floats* shares) { add_slope_shares(tile, weights.data(), shares); });
  for (int64_t m = 0; m < a.columns; ++m) {
    a.column_slopes[m] = column_slope(a.column_slopes[m], a.column_sums[m], a.rows);
  }
  // A row's loss is -log(p_scale) - mean_logit. Many rows share one logarithm.
  double total = 0, product = 1;
  for (int64_t i = 0; i < a.rows; ++i) {
    total -= a.summaries[i].mean_logit;
    product *= a.summaries[i].p_scale;
    if (product < 1e-200 || i + 1 == a.rows) {
      total -= log(product);
      product = 1;
    }
  }
  *loss = static_cast<float>(total / a.rows);
}

void differentiate(const Assignment& a, const Upstream& upstream, Queue) {
  const Columns weights = column_weights(a);
  const Columns slopes = make_columns(a, [&](int64_t m) { return scaled_slope(a, upstream, m); });
  for_each_tile(a, nullptr, [&](auto tile, Floats*) {
    write_gradient(tile, weights.data(), slopes.data(), *upstream.gradient);
  });
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
