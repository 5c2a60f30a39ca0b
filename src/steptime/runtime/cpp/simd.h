// AVX2 helpers. Every kernel computes in fp32, whatever its tensors store.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

using i64 = int64_t;

inline i64 ceil_div(i64 count, i64 unit) { return (count + unit - 1) / unit; }
inline i64 round_up(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }

// In the order of DTYPES in library.py.
enum DType : i64 { FP32, BF16, FP16 };
struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };

// Calls `body` with `data` as a pointer to its real type.
template <class Body>
inline void typed(DType dtype, void* data, Body body) {
  if (dtype == FP32) body(static_cast<float*>(data));
  else if (dtype == BF16) body(static_cast<bf16*>(data));
  else body(static_cast<fp16*>(data));
}

// Calls body(0) to body(COUNT - 1) with no loop, which keeps an array that it indexes in registers.
template <int COUNT, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
  if constexpr (COUNT > 1) unrolled<COUNT - 1>(body);
  body(COUNT - 1);
}

inline __m128i load_16_bytes(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline __m256i load_32_bytes(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
inline void store_32_bytes(void* p, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(p), v); }

inline __m256 load8(const float* p) { return _mm256_loadu_ps(p); }
inline __m256 load8(const fp16* p) { return _mm256_cvtph_ps(load_16_bytes(p)); }
inline __m256 load8(const bf16* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(p)), 16));
}
inline __m256 load8(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}

inline void store8(float* p, __m256 v) { _mm256_storeu_ps(p, v); }
inline void store8(fp16* p, __m256 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
// Rounds to nearest even and keeps NaN, as torch does.
inline void store8(bf16* p, __m256 v) {
  __m256i bits = _mm256_castps_si256(v);
  __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  bits = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF)), 16);
  bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(0x7FC0), _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q)));
  __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), halves);
}

// The first `count` values, and zeros after them. Touches nothing beyond them.
template <class T>
inline __m256 load_up_to8(const T* p, i64 count) {
  if (__builtin_expect(count >= 8, 1)) return load8(p);
  T padded[8] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load8(padded);
}

template <class T>
inline void store_up_to8(T* p, __m256 v, i64 count) {
  if (__builtin_expect(count >= 8, 1)) return store8(p, v);
  T padded[8];
  store8(padded, v);
  std::memcpy(p, padded, count * sizeof(T));
}

template <class From, class To>
inline void convert(const From* from, To* to, i64 count) {
  i64 i = 0;
  for (; i + 8 <= count; i += 8) store8(to + i, load8(from + i));
  if (i < count) store_up_to8(to + i, load_up_to8(from + i, count - i), count - i);
}

inline __m256 splat(float value) { return _mm256_set1_ps(value); }

// The sum of each of four vectors.
inline __m128 sum4(const __m256 (&v)[4]) {
  __m256 pairs = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  return _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
}

inline float sum(__m256 v) { return sum4({v, v, v, v})[0]; }

// The largest value, taking `count` up to a multiple of 8.
inline float largest(const float* x, i64 count, bool magnitude = false) {
  __m256 sign = splat(magnitude ? -0.f : 0.f), top = _mm256_andnot_ps(sign, load8(x));
  for (i64 i = 8; i < count; i += 8) top = _mm256_max_ps(top, _mm256_andnot_ps(sign, load8(x + i)));
  return std::max({top[0], top[1], top[2], top[3], top[4], top[5], top[6], top[7]});
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series to r^7: within 2e-7. NaN stays NaN.
inline __m256 exp8(__m256 x) {
  x = _mm256_min_ps(splat(88.f), _mm256_max_ps(splat(-87.f), x));
  __m256 n = _mm256_round_ps(x * splat(1.44269504f), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  // ln(2) in two parts, the first of which multiplies exactly.
  __m256 r = _mm256_fnmadd_ps(n, splat(-2.12194440e-4f), _mm256_fnmadd_ps(n, splat(0.693359375f), x));
  __m256 series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = _mm256_fmadd_ps(series, r, splat(term));
  __m256i exponent = _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
  return series * _mm256_castsi256_ps(exponent);
}
