// out[m, n] = x[m, k] @ weight[n, k].T for a large m, as in a prefill. Quantised weights are unpacked in the cache, a
// block at a time, and multiplied as 16-bit integers.
#pragma once
#include "gemv.h"
#include "panel.h"
#include "rowwise.h"

// Rows of x that all workers lay out as panels together. The weights are read once for each such block.
constexpr i64 BLOCK_ROWS = 256;
// A block of weights: its rows, which are whole strips and whole vectors, and its steps. Unpacked, it stays in L1.
constexpr i64 BLOCK_COLUMNS = 24, BLOCK_STEPS = 128;
// An unpacked row holds its steps and then their scales. With an odd number of cache lines, rows share no sets.
constexpr i64 UNPACKED_STRIDE = BLOCK_STEPS + 16;

// Each format says how many values make a step, and how to lay out x, unpack a row's steps and multiply a tile.
struct FloatWeights {
  // Half a panel takes two strips at once, since six sums are too few to hide a multiply-add's latency.
  static constexpr i64 HALF_PANEL_COLUMNS = 2 * STRIP;

  static i64 steps(const Gemv& a) { return a.k; }
  static i64 row_bytes(const Gemv& a) { return a.k * (a.dtype == FP32 ? 4 : 2); }

  static void lay_out(const Gemv& a, Worker, i64 top, i64 rows, float* panel, float* x_scales) {
    fill_panel(panel, a.dtype, a.x, evenly_spaced(top * a.k, a.k).data(), rows, a.k);
    std::fill_n(x_scales, PANEL, 1.f);
  }

  static void unpack(const Gemv& a, i64 row, i64 first, i64 steps, float* out) {
    typed(a.dtype, a.weight, [&](auto* from) {
      from += row * a.k + first;
      if (steps < BLOCK_STEPS) return convert(from, out, steps);
      unrolled<BLOCK_STEPS / 8>([&](int i) { store8(out + 8 * i, load8(from + 8 * i)); });
    });
  }

  template <int VECTORS>
  static void multiply(float* sums, const float* panel, const float* strip, i64 steps) {
    constexpr int ROWS = VECTORS == 1 ? HALF_PANEL_COLUMNS : STRIP;
    float_tile<VECTORS, ROWS>(sums, panel, strip, Fixed<UNPACKED_STRIDE>(), Fixed<1>(), steps);
  }
};

struct IntegerWeights {
  static constexpr i64 GROUP_STEPS = GROUP / 2, HALF_PANEL_COLUMNS = STRIP;

  // Whole groups, which x fills with zeros.
  static i64 steps(const Gemv& a) { return round_up(a.k, GROUP) / 2; }

  static void lay_out(const Gemv& a, Worker worker, i64 top, i64 rows, float* panel, float* x_scales) {
    i64 count = steps(a);
    float *wide = worker.scratch<float>(3, 2 * count), *pairs = worker.scratch<float>(4, PANEL * count);
    std::fill(wide + a.k, wide + 2 * count, 0.f);
    for (i64 row = 0; row < rows; row++) {
      widen(a.dtype, a.x, (top + row) * a.k, a.k, wide);
      x_scales[row] = to_int16(wide, 2 * count, reinterpret_cast<int16_t*>(pairs + row * count));
    }
    fill_panel(panel, FP32, pairs, evenly_spaced(0, count).data(), rows, count);
  }
};

struct Int8Weights : IntegerWeights {
  static_assert(2 * BLOCK_STEPS * 128 * 32767 <= INT32_MAX, "a block's sums must fit in 32 bits");
  static i64 row_bytes(const Gemv& a) { return a.k; }

  static void unpack(const Gemv& a, i64 row, i64 first, i64 steps, float* out) {
    const int8_t* from = static_cast<const int8_t*>(a.weight) + row * a.k + 2 * first;
    std::copy_n(from, std::min(2 * steps, a.k - 2 * first), reinterpret_cast<int16_t*>(out));
    if (first == 0) widen(a.dtype, a.scales, row, 1, out + BLOCK_STEPS);
  }

  template <int VECTORS>
  static void multiply(float* sums, const float* panel, const float* strip, i64 steps) {
    integer_tile<VECTORS, UNPACKED_STRIDE>(sums, panel, strip, strip + BLOCK_STEPS, steps, steps);
  }
};

struct Int4Weights : IntegerWeights {
  static i64 row_bytes(const Gemv& a) { return a.k / 2; }

  // A step is one byte.
  static void unpack(const Gemv& a, i64 row, i64 first, i64 steps, float* out) {
    i64 start = row * a.k / 2 + first;
    const uint8_t* from = static_cast<const uint8_t*>(a.weight) + start;
    __m256i eight = _mm256_set1_epi16(8);
    for (i64 step = 0; step < steps; step += GROUP_STEPS) {
      __m256i bytes = _mm256_cvtepu8_epi16(load_16_bytes(from + step));
      store_32_bytes(out + step, _mm256_sub_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(15)), eight));
      store_32_bytes(out + step + 8, _mm256_sub_epi16(_mm256_srli_epi16(bytes, 4), eight));
    }
    widen(a.dtype, a.scales, start / GROUP_STEPS, steps / GROUP_STEPS, out + BLOCK_STEPS);
  }

  template <int VECTORS>
  static void multiply(float* sums, const float* panel, const float* strip, i64 steps) {
    integer_tile<VECTORS, UNPACKED_STRIDE>(sums, panel, strip, strip + BLOCK_STEPS, steps, GROUP_STEPS);
  }
};

// Multiplies `rows` of x, laid out as panels, by `columns` rows of weights from `column` on. The result is one panel of
// BLOCK_COLUMNS steps for each of x's. At the edges this also multiplies whatever the scratch held, to no effect.
template <class Format>
inline const float* block_product(const Gemv& a, Worker worker, const float* x, i64 rows, i64 column, i64 columns) {
  i64 steps = Format::steps(a), panels = ceil_div(rows, PANEL);
  float* sums = worker.zeros(1, panels * PANEL * BLOCK_COLUMNS);
  float* unpacked = worker.scratch<float>(2, BLOCK_COLUMNS * UNPACKED_STRIDE);
  // Each tile asks for its share of the next columns' weights, so that reading memory overlaps the arithmetic.
  const char* next = static_cast<const char*>(a.weight) + (column + columns) * Format::row_bytes(a);
  for (i64 first = 0; first < steps; first += BLOCK_STEPS) {
    i64 count = std::min(BLOCK_STEPS, steps - first);
    i64 lines = ceil_div(STRIP * Format::row_bytes(a) * count, 64 * steps * panels);
    for (i64 c = 0; c < columns; c++) Format::unpack(a, column + c, first, count, unpacked + c * UNPACKED_STRIDE);
    for (i64 top = 0; top < rows; top += PANEL) {
      const float* panel = x + top * round_up(steps, 8) + first * PANEL;
      for (i64 c = 0; c < columns; c += STRIP) {
        for (i64 line = 0; line < lines; line++, next += 64) _mm_prefetch(next, _MM_HINT_T1);
        float *tile = sums + top * BLOCK_COLUMNS + c * PANEL, *strip = unpacked + c * UNPACKED_STRIDE;
        if (rows - top > 8) Format::template multiply<2>(tile, panel, strip, count);
        else if (c % Format::HALF_PANEL_COLUMNS == 0) Format::template multiply<1>(tile, panel, strip, count);
      }
    }
  }
  return sums;
}

template <class Format>
inline void product(const Gemv& a, Worker worker) {
  i64 stride = round_up(Format::steps(a), 8), most_rows = round_up(std::min(a.m, BLOCK_ROWS), PANEL);
  float *x = worker.shared<float>(0, most_rows * (stride + 1)), *x_scales = x + most_rows * stride;
  i64 strips = ceil_div(a.n, STRIP), end = std::min(a.n, worker.end(strips) * STRIP);
  for (i64 first_row = 0; first_row < a.m; first_row += BLOCK_ROWS) {
    i64 rows = std::min(BLOCK_ROWS, a.m - first_row);
    if (first_row) worker.wait_for_all();
    for (i64 top = worker.index * PANEL; top < rows; top += worker.count * PANEL)
      Format::lay_out(a, worker, first_row + top, std::min(PANEL, rows - top), x + top * stride, x_scales + top);
    worker.wait_for_all();
    for (i64 column = worker.begin(strips) * STRIP; column < end; column += BLOCK_COLUMNS) {
      i64 columns = std::min(BLOCK_COLUMNS, end - column);
      const float* sums = block_product<Format>(a, worker, x, rows, column, columns);
      for (i64 top = 0; top < rows; top += PANEL) {
        auto starts = evenly_spaced((first_row + top) * a.n + column, a.n);
        i64 count = std::min(PANEL, rows - top);
        store_panel(sums + top * BLOCK_COLUMNS, x_scales + top, a.dtype, a.out, starts.data(), count, columns);
      }
    }
  }
}

extern "C" void gemm(const Gemv& a, Worker worker) { product<FloatWeights>(a, worker); }
extern "C" void gemm_int8(const Gemv& a, Worker worker) { product<Int8Weights>(a, worker); }
extern "C" void gemm_int4(const Gemv& a, Worker worker) { product<Int4Weights>(a, worker); }

struct Dequant : RowKernel {
  const uint8_t* packed;
  void* scales;
};

extern "C" void dequant(const Dequant& a, Worker worker) {
  i64 groups = a.cols / GROUP;
  float* scales = worker.scratch<float>(0, groups);
  a.for_rows(worker, [&]<class T>(T* to, i64 row) {
    convert(static_cast<const T*>(a.scales) + row * groups, scales, groups);
    const uint8_t* packed = a.packed + row * groups * 16;
    for (i64 g = 0; g < groups; g++) {
      auto value = [&](__m256i levels) { return (_mm256_cvtepi32_ps(levels) - splat(8)) * splat(scales[g]); };
      for (i64 j : {0, 8}) {
        __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(packed + 16 * g + j)));
        store8(to + GROUP * g + j, value(_mm256_and_si256(bytes, _mm256_set1_epi32(15))));
        store8(to + GROUP * g + j + 16, value(_mm256_srli_epi32(bytes, 4)));
      }
    }
  });
}
