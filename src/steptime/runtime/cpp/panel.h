// The inner loops of a prefill's products and attention.
//
// A panel holds 16 rows of activations side by side, as [step][16], so a vector is one step of 8 rows. The other
// operand is read one value at a time and broadcast, so weights, keys and values need no transposing.
#pragma once
#include <array>

#include "simd.h"

constexpr i64 PANEL = 16;
// Rows of the broadcast operand in a tile. 6 x 2 sums, 2 vectors, a broadcast and a product fill the 16 registers.
constexpr i64 STRIP = 6;

template <i64 VALUE>
using Fixed = std::integral_constant<i64, VALUE>;

inline void transpose8(__m256 (&v)[8]) {
  __m256 pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 8; i += 4)
    for (int j = 0; j < 2; j++) {
      quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
      quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xEE);
    }
  for (int i = 0; i < 4; i++) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// Fills a panel from up to 16 rows of `data`, and zeros. `starts` count elements. It writes whole eights of steps.
[[gnu::noinline]] static void fill_panel(float* panel, DType dtype, void* data, const i64* starts, i64 rows,
                                         i64 steps) {
  typed(dtype, data, [&](auto* from) {
    for (i64 top = 0; top < PANEL; top += 8)
      for (i64 step = 0; step < steps; step += 8) {
        __m256 v[8];
        for (int r = 0; r < 8; r++)
          v[r] = top + r < rows ? load_up_to8(from + starts[top + r] + step, steps - step) : splat(0);
        transpose8(v);
        for (int i = 0; i < 8; i++) store8(panel + (step + i) * PANEL + top, v[i]);
      }
  });
}

// The reverse of fill_panel, with each row multiplied by its scale. It reads whole eights of steps.
[[gnu::noinline]] static void store_panel(const float* panel, const float* scales, DType dtype, void* data,
                                          const i64* starts, i64 rows, i64 steps) {
  typed(dtype, data, [&](auto* to) {
    for (i64 top = 0; top < rows; top += 8)
      for (i64 step = 0; step < steps; step += 8) {
        __m256 v[8];
        for (int i = 0; i < 8; i++) v[i] = load8(panel + (step + i) * PANEL + top) * load8(scales + top);
        transpose8(v);
        for (i64 r = 0; r < std::min<i64>(8, rows - top); r++)
          store_up_to8(to + starts[top + r] + step, v[r], steps - step);
      }
  });
}

// The starts of 16 rows that lie `stride` apart.
inline std::array<i64, PANEL> evenly_spaced(i64 first, i64 stride) {
  std::array<i64, PANEL> starts;
  for (i64 row = 0; row < PANEL; row++) starts[row] = first + row * stride;
  return starts;
}

// `count` values of `data` from `start` on, as floats.
[[gnu::noinline]] static void widen(DType dtype, void* data, i64 start, i64 count, float* out) {
  typed(dtype, data, [&](auto* from) { convert(from + start, out, count); });
}

// sums[r][lane] += panel[step][lane] * strip[r * row_stride + step * step_stride], over the first 8 * VECTORS lanes.
// Strides are integers, or Fixed ones, which need no registers.
template <int VECTORS, int ROWS = STRIP>
[[gnu::noinline, gnu::flatten]] static void float_tile(float* sums, const float* panel, const float* strip,
                                                       auto row_stride, auto step_stride, i64 steps) {
  __m256 total[ROWS][VECTORS] = {};
#pragma GCC unroll 2
  for (i64 step = 0; step < steps; step++, panel += PANEL, strip += step_stride) {
    __m256 x[] = {load8(panel), load8(panel + 8)};
    unrolled<ROWS>([&](int r) {
      __m256 w = splat(strip[r * row_stride]);
      unrolled<VECTORS>([&](int j) { total[r][j] = _mm256_fmadd_ps(x[j], w, total[r][j]); });
    });
  }
  unrolled<ROWS>([&](int r) {
    unrolled<VECTORS>([&](int j) {
      float* to = sums + r * PANEL + 8 * j;
      store8(to, load8(to) + total[r][j]);
    });
  });
}

// As float_tile, where a step's 4 bytes hold two 16-bit integers, so an instruction does twice the work. The sums
// of each `group` steps are exact, and are then multiplied by their scale. Scales too lie ROW_STRIDE apart.
template <int VECTORS, i64 ROW_STRIDE>
[[gnu::noinline, gnu::flatten]] static void integer_tile(float* sums, const float* panel, const float* strip,
                                                         const float* scales, i64 steps, i64 group) {
  for (; steps > 0; steps -= group, scales++) {
    __m256i total[STRIP][VECTORS] = {};
    auto add_step = [&](int) {
      __m256i x[] = {load_32_bytes(panel), load_32_bytes(panel + 8)};
      unrolled<STRIP>([&](int r) {
        __m256i w = _mm256_castps_si256(splat(strip[r * ROW_STRIDE]));
        unrolled<VECTORS>([&](int j) {
          __m256i sum = _mm256_add_epi32(total[r][j], _mm256_madd_epi16(x[j], w));
          asm volatile("" : "+x"(sum));  // or the compiler reorders the sums, and runs out of registers
          total[r][j] = sum;
        });
      });
      panel += PANEL, strip++;
    };
    // The first step is apart, so that it adds nothing to the zeros.
    unrolled<2>(add_step);
    for (i64 step = 2; step < group; step += 2) unrolled<2>(add_step);
    unrolled<STRIP>([&](int r) {
      unrolled<VECTORS>([&](int j) {
        float* to = sums + r * PANEL + 8 * j;
        store8(to, _mm256_fmadd_ps(_mm256_cvtepi32_ps(total[r][j]), splat(scales[r * ROW_STRIDE]), load8(to)));
      });
    });
  }
}
