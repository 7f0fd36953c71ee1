// Integer vectors as wide as Floats, for AVX2 and AVX-512.
#pragma once

#include <cstdint>
#include <cstring>

#include "../cpu/simd.h"

namespace bbda::BBDA_INSTRUCTION_SET {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats load(const float* from) { return load(from, kLanes, 0); }
inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

// dot_pairs reads each lane as two 16-bit integers, and returns a[0] * b[0] + a[1] * b[1].
// The stores round to the nearest integer, which must fit.
#ifdef __AVX512F__
inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

inline void store(int16_t* to, Floats values) {
  const __m256i shorts = _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(values));
  std::memcpy(to, &shorts, sizeof shorts);
}

inline void store(uint8_t* to, Floats values) {
  const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(values));
  std::memcpy(to, &bytes, sizeof bytes);
}
#else
inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

inline __m128i round_to_shorts(Floats values) {
  const __m256i ints = _mm256_cvtps_epi32(values);
  return _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
}

inline void store(int16_t* to, Floats values) {
  const __m128i shorts = round_to_shorts(values);
  std::memcpy(to, &shorts, sizeof shorts);
}

inline void store(uint8_t* to, Floats values) {
  const __m128i shorts = round_to_shorts(values), bytes = _mm_packus_epi16(shorts, shorts);
  std::memcpy(to, &bytes, kLanes);
}
#endif

}  // namespace bbda::BBDA_INSTRUCTION_SET
