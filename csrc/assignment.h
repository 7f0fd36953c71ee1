// The arithmetic of the prototype loss (UB²DA, eqs. 7 to 9). T is float or a vector of floats.
//
// For one row, with x the logits, c the column sums and w = 1 / sqrt(c):
//   p = softmax(x)        q = p w / sum(p w)        loss = log(sum(exp x)) - sum(q x)
// The loss depends on x directly, and through c, which every row feeds:
//   slope = d(mean loss)/dc = the mean over rows of q (x - sum(q x)) / 2c
//   d(mean loss)/dx = (p - q (1 + x - sum(q x))) / rows + p (slope - sum(p slope))
#pragma once

#include <cmath>

#include "kernels.h"

namespace bbda {

template <class T>
BBDA_SHARED T logit(const Assignment& a, T similarity, float peak) {
  const T x = (similarity - peak) * a.inverse_temperature;
  const T lowest = a.lowest_logit - T{};
  return lowest > x ? lowest : x;  // in this order a NaN passes through
}

BBDA_SHARED float column_weight(float column_sum) { return 1.0f / sqrtf(column_sum); }

// One row's share of a column's slope, before column_slope scales the total.
template <class T>
BBDA_SHARED T slope_share(T x, T exp_x, const RowSummary& row) {
  return exp_x * (x - row.mean_logit) * row.q_scale;
}

BBDA_SHARED float column_slope(float shares, float column_sum, int64_t rows) {
  return shares * column_weight(column_sum) / (2 * static_cast<float>(rows) * column_sum);
}

// A column's slope times the upstream gradient, over all ranks.
BBDA_SHARED float scaled_slope(const Assignment& a, const Upstream& upstream, int64_t column) {
  if (upstream.global_slopes) return upstream.global_slopes[column];
  return *upstream.gradient * a.column_slopes[column];
}

// The gradient of one similarity. The row's constants are gathered first, so that an element
// costs four multiplications.
struct GradientTerms {
  float of_slope, constant, of_weight, logit_offset;
};

BBDA_SHARED GradientTerms gradient_terms(const Assignment& a, const RowSummary& row, float upstream,
                                         float exp_dot_slope) {
  const float row_share = upstream / static_cast<float>(a.rows);
  const float p_scale = a.inverse_temperature * row.p_scale;
  const float q_scale = a.inverse_temperature * row.q_scale * row_share;
  return {p_scale, p_scale * (row_share - row.p_scale * exp_dot_slope), q_scale,
          q_scale * (1.0f - row.mean_logit)};
}

template <class T>
BBDA_SHARED T similarity_gradient(T x, T exp_x, T weight, T slope, const GradientTerms& terms) {
  return exp_x * (slope * terms.of_slope + terms.constant -
                  weight * (x * terms.of_weight + terms.logit_offset));
}

}  // namespace bbda
