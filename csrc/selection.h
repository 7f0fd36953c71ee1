// The arithmetic of category-wise sampling (IterLNL, eq. 11).
//
// A loss is at most the k-th smallest value of a buffer exactly when fewer than k values are
// smaller than it, so the kernels count and never sort.
#pragma once

#include <cmath>

#include "kernels.h"

namespace bbda {

// k = ceil(R * length), within 1..length. The factor undoes R's rounding to float32, which would
// make 0.6 * 100 into 61.
BBDA_SHARED int32_t threshold_rank(float keep_rate, int32_t length) {
  const double rank = ceil(double{keep_rate} * length * (1 - 0x1p-22));
  return rank >= length ? length : rank > 1 ? static_cast<int32_t>(rank) : 1;
}

// A NaN loss, or a label with no buffer, is neither kept nor pushed.
BBDA_SHARED bool is_usable(float loss, int64_t label, int64_t classes) {
  return loss == loss && static_cast<uint64_t>(label) < static_cast<uint64_t>(classes);
}

// Any cursor, even a damaged one, names a slot inside the ring.
BBDA_SHARED int32_t ring_slot(int64_t position, int32_t length) {
  const uint64_t slot = position, size = length;
  return static_cast<int32_t>(slot < size ? slot : slot % size);
}

}  // namespace bbda
