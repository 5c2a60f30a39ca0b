// out[m, n] = x[m, k] @ weight[n, k].T for a small m. Each weight is read from memory once.
#pragma once
#include "worker.h"

// A core keeps more reads in flight when they lie in several distant places than in one run: with four such streams
// it reads a third faster. So each worker splits its rows of weights in four, and takes one row of each at a time.
constexpr int STREAMS = 4;
// Each stream is asked for this far ahead, since the hardware prefetcher stops at each page.
constexpr i64 STREAM_PREFETCH_BYTES = 1024;
// Output columns of one stream that are finished in fp32 and then stored together.
constexpr i64 TILE = 8;
constexpr i64 GROUP = 32;

inline void prefetch(const void* p, i64 bytes) { _mm_prefetch(static_cast<const char*>(p) + bytes, _MM_HINT_T0); }

// x times four rows of weights.
template <class W>
inline __m128 dot4(const float* x, const W* const (&row)[STREAMS], i64 k) {
  constexpr i64 LINE = 64 / sizeof(W);
  __m256 even[STREAMS] = {}, odd[STREAMS] = {};
  i64 i = 0;
  while (i + LINE <= k) {
    unrolled<STREAMS>([&](int r) { prefetch(row[r] + i, STREAM_PREFETCH_BYTES); });
    unrolled<LINE / 16>([&](int) {
      __m256 x0 = load8(x + i), x1 = load8(x + i + 8);
      unrolled<STREAMS>([&](int r) {
        even[r] = _mm256_fmadd_ps(load8(row[r] + i), x0, even[r]);
        odd[r] = _mm256_fmadd_ps(load8(row[r] + i + 8), x1, odd[r]);
      });
      i += 16;
    });
  }
  for (int r = 0; r < STREAMS; r++) even[r] += odd[r];
  for (; i < k; i += 8)
    for (int r = 0; r < STREAMS; r++) even[r] += load_up_to8(row[r] + i, k - i) * load_up_to8(x + i, k - i);
  return sum4(even);
}

// As dot4, for 4-bit rows. A nibble is its level plus 8, and `offsets` holds what that adds in each group.
inline __m128 dot4_int4(const int16_t* x, const float* offsets, const uint8_t* const (&row)[STREAMS],
                        const float* const (&scales)[STREAMS], i64 groups) {
  __m256 total[STREAMS] = {};
  for (i64 g = 0; g < groups; g++) {
    // Four groups fill a cache line, so the streams take turns.
    prefetch(row[g & (STREAMS - 1)] + 16 * g, STREAM_PREFETCH_BYTES);
    __m256i x_low = load_32_bytes(x + GROUP * g), x_high = load_32_bytes(x + GROUP * g + 16);
    for (int r = 0; r < STREAMS; r++) {
      __m256i bytes = _mm256_cvtepu8_epi16(load_16_bytes(row[r] + 16 * g));
      __m256i low = _mm256_madd_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(15)), x_low);
      __m256i high = _mm256_madd_epi16(_mm256_srli_epi16(bytes, 4), x_high);
      __m256 products = _mm256_cvtepi32_ps(_mm256_add_epi32(low, high));
      total[r] = _mm256_fmadd_ps(products, splat(scales[r][g]), total[r]);
    }
  }
  // The last vector reads on into the scratch, so both factors are masked.
  for (i64 g = 0; g < groups; g += 8) {
    __m256 inside = _mm256_cmp_ps(_mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7), splat(groups - g), _CMP_LT_OQ);
    __m256 offset = _mm256_and_ps(load8(offsets + g), inside);
    for (int r = 0; r < STREAMS; r++) total[r] -= _mm256_and_ps(load8(scales[r] + g), inside) * offset;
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

inline void fill_offsets(const int16_t* x, i64 groups, float* offsets) {
  auto times_eight = [&](i64 i) { return _mm256_madd_epi16(load_32_bytes(x + i), _mm256_set1_epi16(8)); };
  for (i64 g = 0; g < groups; g++)
    offsets[g] = sum(_mm256_cvtepi32_ps(_mm256_add_epi32(times_eight(GROUP * g), times_eight(GROUP * g + 16))));
}

// Up to TILE output columns, which are rows of the weights.
struct Tile {
  i64 first, count;

  // Past its end, a tile repeats its last column.
  i64 column(i64 c) const { return first + std::min(c, count - 1); }
};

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

  // Calls body(tiles) with the next tile of each of this worker's streams. One that has run out repeats the last tile.
  template <class Body>
  void for_tiles(Worker worker, Body body) const {
    i64 begin = worker.begin(ceil_div(n, TILE)), end = worker.end(ceil_div(n, TILE));
    i64 stream_tiles = ceil_div(end - begin, STREAMS);
    for (i64 t = 0; t < stream_tiles; t++) {
      Tile tiles[STREAMS];
      for (int r = 0; r < STREAMS; r++) {
        i64 first = std::min(begin + r * stream_tiles + t, end - 1) * TILE;
        tiles[r] = {first, std::min(TILE, n - first)};
      }
      body(tiles);
    }
  }

  // Fills the tiles in one row of the output. dots(c) gives column c of each.
  template <class Dots>
  void store(const Tile (&tiles)[STREAMS], i64 row, Dots dots) const {
    float sums[STREAMS][TILE];
    for (i64 c = 0; c < TILE; c++) {
      __m128 column = dots(c);
      for (int r = 0; r < STREAMS; r++) sums[r][c] = column[r];
    }
    typed(dtype, out, [&](auto* to) {
      for (int r = 0; r < STREAMS; r++) store_up_to8(to + row * n + tiles[r].first, load8(sums[r]), tiles[r].count);
    });
  }

  template <class W>
  void dense(Worker worker, const W* w) const {
    const float* wide = x_as_float(worker);
    for_tiles(worker, [&](const Tile(&tiles)[STREAMS]) {
      float scale[STREAMS][TILE];
      for (int r = 0; r < STREAMS; r++) {
        store8(scale[r], splat(1));
        if (scales) typed(dtype, scales, [&](auto* from) { convert(from + tiles[r].first, scale[r], tiles[r].count); });
      }
      for (i64 row = 0; row < m; row++)
        store(tiles, row, [&](i64 c) {
          const W* rows[STREAMS];
          for (int r = 0; r < STREAMS; r++) rows[r] = w + tiles[r].column(c) * k;
          return dot4(wide + row * k, rows, k) * __m128{scale[0][c], scale[1][c], scale[2][c], scale[3][c]};
        });
    });
  }
};

extern "C" void gemv(const Gemv& a, Worker worker) {
  typed(a.dtype, a.weight, [&](auto* w) { a.dense(worker, w); });
}

extern "C" void gemv_int8(const Gemv& a, Worker worker) { a.dense(worker, static_cast<const int8_t*>(a.weight)); }

extern "C" void gemv_int4(const Gemv& a, Worker worker) {
  i64 groups = a.k / GROUP, tile_groups = TILE * groups;
  const float* wide = a.x_as_float(worker);
  int16_t* x = worker.scratch<int16_t>(1, a.m * a.k);
  float* offsets = worker.scratch<float>(2, a.m * groups);
  float *steps = worker.scratch<float>(3, a.m), *scales = worker.scratch<float>(4, STREAMS * tile_groups);
  for (i64 row = 0; row < a.m; row++) steps[row] = to_int16(wide + row * a.k, a.k, x + row * a.k);
  fill_offsets(x, a.m * groups, offsets);
  a.for_tiles(worker, [&](const Tile(&tiles)[STREAMS]) {
    typed(a.dtype, a.scales, [&](auto* all) {
      for (int r = 0; r < STREAMS; r++) {
        auto* from = all + tiles[r].first * groups;
        for (i64 line = 0; line < i64(tile_groups * sizeof(*from)); line += 64) prefetch(from + tile_groups, line);
        convert(from, scales + r * tile_groups, tiles[r].count * groups);
      }
    });
    for (i64 row = 0; row < a.m; row++)
      a.store(tiles, row, [&](i64 c) {
        const uint8_t* rows[STREAMS];
        const float* row_scales[STREAMS];
        for (int r = 0; r < STREAMS; r++) {
          rows[r] = static_cast<const uint8_t*>(a.weight) + tiles[r].column(c) * groups * 16;
          row_scales[r] = scales + r * tile_groups + (tiles[r].column(c) - tiles[r].first) * groups;
        }
        return dot4_int4(x + row * a.k, offsets + row * groups, rows, row_scales, groups) * steps[row];
      });
  });
}
