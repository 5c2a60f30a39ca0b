// out[m, n] = x[m, k] @ weight[n, k].T for a small m. Each weight is read from memory once.
#pragma once
#include "worker.h"

// Weights are asked for this far ahead, since the hardware prefetcher stops at each page.
constexpr i64 PREFETCH_BYTES = 4096;
// Output columns that are finished in fp32 and then stored together.
constexpr i64 TILE = 16;
constexpr i64 GROUP = 32;

inline void prefetch(const void* p, i64 bytes) { _mm_prefetch(static_cast<const char*>(p) + bytes, _MM_HINT_T0); }

// x times four rows of `w`. With fewer `rows` left, the last is repeated.
template <class W>
inline __m128 dot4(const float* x, const W* w, i64 stride, i64 rows, i64 k) {
  constexpr i64 STEP = 16, STEP_BYTES = 4 * STEP * sizeof(W);
  const W* row[4];
  __m256 even[4] = {}, odd[4] = {};
  for (int r = 0; r < 4; r++) row[r] = w + std::min<i64>(r, rows - 1) * stride;
  i64 ahead = std::max<i64>(PREFETCH_BYTES, 4 * k * sizeof(W)), i = 0;
  for (; i + STEP <= k; i += STEP, ahead += STEP_BYTES) {
    for (i64 line = 0; line < STEP_BYTES; line += 64) prefetch(w, ahead + line);
    __m256 x0 = load8(x + i), x1 = load8(x + i + 8);
    for (int r = 0; r < 4; r++) {
      even[r] = _mm256_fmadd_ps(load8(row[r] + i), x0, even[r]);
      odd[r] = _mm256_fmadd_ps(load8(row[r] + i + 8), x1, odd[r]);
    }
  }
  for (int r = 0; r < 4; r++) even[r] += odd[r];
  for (; i < k; i += 8)
    for (int r = 0; r < 4; r++) even[r] += load_up_to8(row[r] + i, k - i) * load_up_to8(x + i, k - i);
  return sum4(even);
}

// As dot4, for 4-bit rows. `offsets` holds for each group what its 32 values of x add when every nibble is 8.
inline __m128 dot4_int4(const int16_t* x, const int32_t* offsets, const uint8_t* w, const float* scales, i64 rows,
                        i64 groups) {
  i64 first[4], ahead = std::max<i64>(PREFETCH_BYTES, 64 * groups);
  __m256 total[4] = {};
  for (int r = 0; r < 4; r++) first[r] = std::min<i64>(r, rows - 1) * groups;
  for (i64 g = 0; g < groups; g++) {
    prefetch(w, ahead + 64 * g);
    __m256i x_low = load_32_bytes(x + GROUP * g), x_high = load_32_bytes(x + GROUP * g + 16);
    __m256i offset = load_32_bytes(offsets + 8 * g);
    for (int r = 0; r < 4; r++) {
      __m256i bytes = _mm256_cvtepu8_epi16(load_16_bytes(w + 16 * (first[r] + g)));
      __m256i low = _mm256_madd_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(15)), x_low);
      __m256i high = _mm256_madd_epi16(_mm256_srli_epi16(bytes, 4), x_high);
      __m256 products = _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_add_epi32(low, high), offset));
      total[r] = _mm256_fmadd_ps(products, splat(scales[first[r] + g]), total[r]);
    }
  }
  return sum4(total);
}

// Rounds a row to 16-bit integers, which multiply twice as fast as floats, and returns the value of one step. The
// error is 2,000 times smaller than that of a 4-bit weight.
inline float to_int16(const float* x, i64 k, int16_t* out) {
  float step = std::max(largest(x, k, true), 1e-30f) / 32767;
  __m256 inverse = splat(1 / step), poison = {};
  for (i64 i = 0; i < k; i += 16) {
    __m256 a = load8(x + i) * inverse, b = load8(x + i + 8) * inverse;
    poison += (a + b) * splat(0);  // integers cannot carry a NaN or an infinity, so the step does
    __m256i values = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
    store_32_bytes(out + i, _mm256_permute4x64_epi64(values, 0xD8));
  }
  return step + sum(poison);
}

inline void fill_offsets(const int16_t* x, i64 groups, int32_t* offsets) {
  auto times_eight = [&](i64 i) { return _mm256_madd_epi16(load_32_bytes(x + i), _mm256_set1_epi16(8)); };
  for (i64 g = 0; g < groups; g++)
    store_32_bytes(offsets + 8 * g, _mm256_add_epi32(times_eight(GROUP * g), times_eight(GROUP * g + 16)));
}

// x, out, the scales and float weights share `dtype`. All are contiguous.
struct Gemv {
  DType dtype;
  void *out, *x, *weight, *scales;
  i64 m, n, k;

  const float* x_as_float(Worker worker) const {
    float* wide = worker.scratch<float>(0, m * k);
    typed(dtype, x, [&](auto* from) { convert(from, wide, m * k); });
    return wide;
  }

  void store(const float* tile, i64 row, i64 column, i64 count) const {
    typed(dtype, out, [&](auto* to) { convert(tile, to + row * n + column, count); });
  }

  // Calls body(first column, columns) for this worker's tiles, in the order that the weights lie in memory.
  template <class Body>
  void for_tiles(Worker worker, Body body) const {
    i64 tiles = (n + TILE - 1) / TILE;
    for (i64 t = worker.begin(tiles), end = worker.end(tiles); t < end; t++)
      body(t * TILE, std::min(TILE, n - t * TILE));
  }

  template <class W>
  void dense(Worker worker, const W* w) const {
    const float* wide = x_as_float(worker);
    for_tiles(worker, [&](i64 column, i64 count) {
      float tile[TILE], scale[TILE];
      std::fill_n(scale, TILE, 1.f);
      if (scales) typed(dtype, scales, [&](auto* from) { convert(from + column, scale, count); });
      for (i64 row = 0; row < m; row++) {
        for (i64 c = 0; c < count; c += 4)
          _mm_storeu_ps(tile + c, dot4(wide + row * k, w + (column + c) * k, k, count - c, k) * _mm_loadu_ps(scale + c));
        store(tile, row, column, count);
      }
    });
  }
};

extern "C" void gemv(const Gemv& a, Worker worker) {
  typed(a.dtype, a.weight, [&](auto* w) { a.dense(worker, w); });
}

extern "C" void gemv_int8(const Gemv& a, Worker worker) { a.dense(worker, static_cast<const int8_t*>(a.weight)); }

extern "C" void gemv_int4(const Gemv& a, Worker worker) {
  i64 groups = a.k / GROUP;
  const float* wide = a.x_as_float(worker);
  int16_t* x = worker.scratch<int16_t>(1, a.m * a.k);
  int32_t* offsets = worker.scratch<int32_t>(2, a.m * groups * 8);
  float *steps = worker.scratch<float>(3, a.m), *scales = worker.scratch<float>(4, TILE * groups);
  for (i64 row = 0; row < a.m; row++) steps[row] = to_int16(wide + row * a.k, a.k, x + row * a.k);
  fill_offsets(x, a.m * groups, offsets);
  a.for_tiles(worker, [&](i64 column, i64 count) {
    float tile[TILE];
    const uint8_t* w = static_cast<const uint8_t*>(a.weight) + column * groups * 16;
    typed(a.dtype, a.scales, [&](auto* from) {
      for (i64 line = 0; line < i64(TILE * groups * sizeof(*from)); line += 64)
        prefetch(from + (column + 2 * TILE) * groups, line);
      convert(from + column * groups, scales, count * groups);
    });
    for (i64 row = 0; row < a.m; row++) {
      for (i64 c = 0; c < count; c += 4) {
        __m128 sums = dot4_int4(x + row * a.k, offsets + row * groups * 8, w + c * groups * 16, scales + c * groups,
                                count - c, groups);
        _mm_storeu_ps(tile + c, sums * _mm_set1_ps(steps[row]));
      }
      a.store(tile, row, column, count);
    }
  });
}
