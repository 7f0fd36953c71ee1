#include "../selection.h"

#include <vector>

#include "simd.h"

namespace bbda::BBDA_INSTRUCTION_SET {
namespace {

float count_smaller(const float* buffer, int32_t length, float loss) {
  Floats counts{};
  for_each_vector(length, [&](int64_t v, int lanes) {
    counts = load(buffer + v * kLanes, lanes, INFINITY) < loss ? counts + 1.0f : counts;
  });
  return sum_lanes(counts);
}

// What the counts so far have shown of one class's threshold: it lies in [kept, dropped).
// Only a loss between the two needs a count, so n samples of a class cost about 2 ln n counts.
struct Bracket {
  float kept = -INFINITY;
  float dropped = NAN;  // no loss is at or above a NaN, not even an infinite one
};

// With fewer samples a class, a bracket's mispredicted branches cost more than the counts it saves.
constexpr int64_t kSamplesWorthBrackets = 48;

template <class Decide>
void select(const Selection s, Decide decide) {
  for (int64_t i = 0; i < s.batch; ++i) {
    s.keep[i] = is_usable(s.losses[i], s.labels[i], s.classes) && decide(s.losses[i], s.labels[i]);
  }
}

}  // namespace

void select_and_push(const Selection& selection, Queue) {
  const Selection s = selection;  // a copy, which the stores below cannot alias
  const float rank = static_cast<float>(threshold_rank(*s.keep_rate, s.length));
  const auto by_counting = [=](float loss, int64_t label) {
    return count_smaller(s.buffers + label * s.length, s.length, loss) < rank;
  };
  if (s.batch < kSamplesWorthBrackets * s.classes) {
    select(s, by_counting);
  } else {
    std::vector<Bracket> brackets(s.classes);
    select(s, [&](float loss, int64_t label) {
      Bracket& known = brackets[label];
      bool keep = loss <= known.kept;
      if (keep == (loss >= known.dropped)) {
        keep = by_counting(loss, label);
        (keep ? known.kept : known.dropped) = loss;
      }
      return keep;
    });
  }
  for (int64_t i = 0; i < s.batch; ++i) {
    const int64_t label = s.labels[i];
    if (!is_usable(s.losses[i], label, s.classes)) continue;
    const int32_t slot = ring_slot(s.cursors[label], s.length);
    s.buffers[label * s.length + slot] = s.losses[i];
    s.cursors[label] = slot + 1 == s.length ? 0 : slot + 1;
  }
}

}  // namespace bbda::BBDA_INSTRUCTION_SET
