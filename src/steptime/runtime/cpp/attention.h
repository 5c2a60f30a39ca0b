// Attention one query at a time, for decoding.
#pragma once
#include "gemv.h"
#include "rowwise.h"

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

// out = scale * weights @ v, over `8 * VECTORS` columns, which stay in registers.
template <int VECTORS, class T>
inline void mix_values(T* out, const float* weights, const T* v, i64 keys, i64 stride, i64 width, float scale) {
  __m256 total[VECTORS] = {};
  for (i64 key = 0; key < keys; key++, v += stride) {
    for (i64 line = 0; line < i64(8 * VECTORS * sizeof(T)); line += 64) prefetch(v, PREFETCH_BYTES + line);
    for (int j = 0; j < VECTORS; j++)
      total[j] += splat(weights[key]) * (VECTORS > 1 ? load8(v + 8 * j) : load_up_to8(v, width));
  }
  for (int j = 0; j < VECTORS; j++) store_up_to8(out + 8 * j, total[j] * splat(scale), width - 8 * j);
}

extern "C" void attention(const Attention& a, Worker worker) {
  i64 heads = a.q.inner, cols = a.cols;
  float *query = worker.scratch<float>(0, cols), *scores = worker.scratch<float>(1, a.capacity + 8);
  __m128 scale = _mm_set1_ps(1 / std::sqrt(float(cols)));
  a.for_rows(worker, [&]<class T>(T* to, i64 row) {
    i64 sequence = row / heads / a.tokens, kv_head = row % heads / (heads / a.kv_heads);
    auto [first, end] = a.visible(sequence, row / heads % a.tokens);
    i64 keys = end - first, k_stride = a.k.key_stride, v_stride = a.v.key_stride;
    const T* k = static_cast<const T*>(a.k.data) + a.k.start(sequence, kv_head, first);
    const T* v = static_cast<const T*>(a.v.data) + a.v.start(sequence, kv_head, first);

    convert(a.q.at<T>(row), query, cols);
    for (i64 key = 0; key < keys; key += 4)
      _mm_storeu_ps(scores + key, dot4(query, k + key * k_stride, k_stride, keys - key, cols) * scale);
    float inverse = 1 / exponentiate(scores, keys);
    i64 c = 0;
    for (; c + 64 <= cols; c += 64) mix_values<8>(to + c, scores, v + c, keys, v_stride, 64, inverse);
    for (; c < cols; c += 8) mix_values<1>(to + c, scores, v + c, keys, v_stride, cols - c, inverse);
  });
}
