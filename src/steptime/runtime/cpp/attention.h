// Attention for decoding. Up to three of a token's heads that share keys and values read them together.
#pragma once
#include "gemv.h"
#include "rowwise.h"

// Keys and values are asked for this far ahead, since the hardware prefetcher stops at each page.
constexpr i64 PREFETCH_BYTES = 4096;

// Keys or values, [batch, kv_heads, capacity, cols], whose last dimension is contiguous. Strides count elements.
struct Heads {
  void* data;
  i64 sequence_stride, head_stride, key_stride;

  i64 start(i64 sequence, i64 head, i64 key) const {
    return sequence * sequence_stride + head * head_stride + key * key_stride;
  }
};

struct KeyRange {
  i64 first, end;
};

// q is [batch * tokens, heads, cols].
struct Attention : RowKernel {
  Rows q;
  Heads k, v;
  const i64* lengths;  // null when every key counts
  i64 tokens, kv_heads, capacity, causal, window;

  // The keys that a token sees. There is always one.
  KeyRange visible(i64 sequence, i64 token) const {
    i64 length = lengths ? std::clamp<i64>(lengths[sequence], 1, capacity) : capacity;
    i64 position = std::max<i64>(length - tokens + token, 0);
    return {std::max<i64>(position + 1 - window, 0), causal ? position + 1 : length};
  }
};

// Turns scores into exp(score - the largest), and returns their sum.
inline float exponentiate(float* scores, i64 count) {
  std::fill_n(scores + count, 8, -INFINITY);
  __m256 top = splat(largest(scores, count)), total = {};
  for (i64 i = 0; i < count; i += 8) {
    __m256 weights = exp8(load8(scores + i) - top);
    store8(scores + i, weights);
    total += weights;
  }
  return sum(total);
}

// scores[query][key] = scale * queries[query] . k[key]. Queries are padded with zeros, and all rows are `stride` apart.
template <int QUERIES, class T>
[[gnu::flatten]] inline void score_keys(float* scores, const float* queries, i64 stride, const T* k, i64 k_stride,
                                        i64 keys, i64 cols) {
  __m128 scale = _mm_set1_ps(1 / std::sqrt(float(cols)));
  for (i64 key = 0; key < keys; key += 4) {
    __m256 total[QUERIES][4] = {};
    const T* row[4];
    unrolled<4>([&](int r) { row[r] = k + std::min(key + r, keys - 1) * k_stride; });
    for (i64 line = 0; line < i64(4 * cols * sizeof(T)); line += 64) prefetch(row[0], PREFETCH_BYTES + line);
    auto add_columns = [&](i64 c, i64 width) {
      unrolled<4>([&](int r) {
        __m256 values = load_up_to8(row[r] + c, width);
        unrolled<QUERIES>([&](int q) { total[q][r] += values * load8(queries + q * stride + c); });
      });
    };
    i64 c = 0;
    for (; c + 8 <= cols; c += 8) add_columns(c, 8);
    if (c < cols) add_columns(c, cols - c);
    unrolled<QUERIES>([&](int q) { _mm_storeu_ps(scores + q * stride + key, sum4(total[q]) * scale); });
  }
}

// out[query] = scales[query] * weights[query] @ v, over `width` of the `cols` columns. The sums stay in registers.
template <int QUERIES, int VECTORS, class T>
[[gnu::flatten]] inline void mix_values(T* out, const float* weights, const float* scales, i64 stride, const T* v,
                                        i64 v_stride, i64 keys, i64 cols, i64 width) {
  __m256 total[QUERIES][VECTORS] = {};
  for (i64 key = 0; key < keys; key++, v += v_stride) {
    for (i64 line = 0; line < i64(8 * VECTORS * sizeof(T)); line += 64) prefetch(v, PREFETCH_BYTES + line);
    unrolled<VECTORS>([&](int j) {
      __m256 values = VECTORS > 1 ? load8(v + 8 * j) : load_up_to8(v, width);
      unrolled<QUERIES>([&](int q) { total[q][j] += splat(weights[q * stride + key]) * values; });
    });
  }
  unrolled<QUERIES>([&](int q) {
    unrolled<VECTORS>([&](int j) { store_up_to8(out + q * cols + 8 * j, total[q][j] * splat(scales[q]), width); });
  });
}

template <int QUERIES, class T>
inline void attend_rows(const Attention& a, Worker worker, T* out, i64 row) {
  i64 heads = a.q.inner, cols = a.cols, stride = round_up(std::max(a.capacity, cols) + 8, 8);
  i64 sequence = row / heads / a.tokens, kv_head = row % heads / (heads / a.kv_heads);
  auto [first, end] = a.visible(sequence, row / heads % a.tokens);
  const T* k = static_cast<const T*>(a.k.data) + a.k.start(sequence, kv_head, first);
  const T* v = static_cast<const T*>(a.v.data) + a.v.start(sequence, kv_head, first);
  float *queries = worker.scratch<float>(0, QUERIES * stride), *scores = worker.scratch<float>(1, QUERIES * stride);
  for (int q = 0; q < QUERIES; q++) {
    convert(a.q.at<T>(row + q), queries + q * stride, cols);
    store8(queries + q * stride + cols, splat(0));
  }
  i64 keys = end - first, c = 0;
  score_keys<QUERIES>(scores, queries, stride, k, a.k.key_stride, keys, cols);
  float inverses[QUERIES];
  for (int q = 0; q < QUERIES; q++) inverses[q] = 1 / exponentiate(scores + q * stride, keys);
  for (; c + 32 <= cols; c += 32)
    mix_values<QUERIES, 4>(out + c, scores, inverses, stride, v + c, a.v.key_stride, keys, cols, 32);
  for (; c < cols; c += 8)
    mix_values<QUERIES, 1>(out + c, scores, inverses, stride, v + c, a.v.key_stride, keys, cols, cols - c);
}

extern "C" void attention(const Attention& a, Worker worker) {
  i64 group = a.q.inner / a.kv_heads;
  typed(a.dtype, a.out, [&](auto* out) {
    for (i64 row = worker.begin(a.rows), end = worker.end(a.rows), together; row < end; row += together) {
      i64 left = std::min(group - row % group, end - row);
      together = ceil_div(left, ceil_div(left, 3));  // four are 2 + 2, not 3 + 1
      if (together == 3) attend_rows<3>(a, worker, out + row * a.cols, row);
      else if (together == 2) attend_rows<2>(a, worker, out + row * a.cols, row);
      else attend_rows<1>(a, worker, out + row * a.cols, row);
    }
  });
}
