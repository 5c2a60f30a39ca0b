// Attention for many queries, as in a prefill: a block of keys at a time, with a running softmax (Dao et al., 2022).
//
// Queries lie in panels, so scores are [key][query], and the softmax works down whole vectors.
#pragma once
#include "attention.h"
#include "panel.h"

// A task is this many of the queries that share a KV head, in the order [token][head]. They share the widened keys.
constexpr i64 TASK_QUERIES = 4 * PANEL;
constexpr i64 BLOCK_KEYS = 8 * STRIP;

// One panel of queries, and its softmax so far.
struct QueryPanel {
  // Panels of `cols` steps: the queries, and the weighted sums of values.
  float *queries, *mixed;
  float largest_score[PANEL], total_weight[PANEL];
  KeyRange visible[PANEL];

  // Takes in `count` keys and values from `first` on, which are rows of floats `stride` apart.
  void attend(const float* keys, const float* values, i64 stride, i64 cols, i64 first, i64 count) {
    count = std::min(count, visible[PANEL - 1].end - first);
    if (count <= 0 || first + count <= visible[0].first) return;
    alignas(64) float scores[BLOCK_KEYS * PANEL] = {};
    for (i64 key = 0; key < count; key += STRIP)
      float_tile<2>(scores + key * PANEL, queries, keys + key * stride, stride, 1, cols);
    if (first < visible[PANEL - 1].first || first + count > visible[0].end) mask(scores, first, count);
    for (i64 lane : {0, 8}) weigh(scores, lane, cols, count);
    for (i64 c = 0; c < cols; c += STRIP) float_tile<2>(mixed + c * PANEL, scores, values + c, 1, stride, count);
  }

 private:
  void mask(float* scores, i64 first, i64 count) const {
    for (i64 lane = 0; lane < PANEL; lane++) {
      i64 begin = std::min(visible[lane].first - first, count), end = std::max<i64>(visible[lane].end - first, 0);
      for (i64 key = 0; key < begin; key++) scores[key * PANEL + lane] = -INFINITY;
      for (i64 key = end; key < count; key++) scores[key * PANEL + lane] = -INFINITY;
    }
  }

  // Turns 8 queries' scores into weights, and rescales what earlier blocks added to the new largest score.
  void weigh(float* scores, i64 lane, i64 cols, i64 count) {
    __m256 before = load8(largest_score + lane), top = before, scale = splat(1 / std::sqrt(float(cols)));
    for (i64 key = 0; key < count; key++) top = _mm256_max_ps(top, load8(scores + key * PANEL + lane));
    __m256 fade = weight8((before - top) * scale), total = load8(total_weight + lane) * fade;
    for (i64 key = 0; key < count; key++) {
      __m256 weights = weight8((load8(scores + key * PANEL + lane) - top) * scale);
      store8(scores + key * PANEL + lane, weights);
      total += weights;
    }
    for (i64 c = 0; c < cols; c++) store8(mixed + c * PANEL + lane, load8(mixed + c * PANEL + lane) * fade);
    store8(largest_score + lane, top);
    store8(total_weight + lane, total);
  }

  // e^x, but exactly 0 where it is too small to count: a masked key adds nothing, and no product is subnormal and slow.
  static __m256 weight8(__m256 x) { return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-50), _CMP_LT_OQ), exp8(x)); }
};

inline void attend_task(const Attention& a, Worker worker, i64 sequence, i64 kv_head, i64 first_query) {
  i64 heads = a.q.inner, group = heads / a.kv_heads, cols = a.cols;
  i64 queries = std::min(TASK_QUERIES, a.tokens * group - first_query), panel_count = ceil_div(queries, PANEL);
  // Room for whole strips and vectors. What lies beyond `cols` is multiplied and never used; zeros cannot be slow.
  i64 stride = round_up(cols + STRIP, 8);
  float* keys = worker.zeros(0, BLOCK_KEYS * stride);
  float* values = worker.zeros(1, BLOCK_KEYS * stride);
  float* mixed = worker.zeros(2, TASK_QUERIES * stride);
  float* all_queries = worker.scratch<float>(3, TASK_QUERIES * stride);
  auto token_of = [&](i64 query) { return (first_query + std::min(query, queries - 1)) / group; };
  auto row_of = [&](i64 query) {
    return (sequence * a.tokens + token_of(query)) * heads + kv_head * group + (first_query + query) % group;
  };

  QueryPanel panels[TASK_QUERIES / PANEL];
  for (i64 top = 0; top < queries; top += PANEL) {
    QueryPanel& panel = panels[top / PANEL] = {all_queries + top * stride, mixed + top * stride, {}, {}, {}};
    i64 starts[PANEL];
    for (i64 lane = 0; lane < PANEL; lane++) {
      starts[lane] = a.q.start(row_of(top + lane));
      panel.largest_score[lane] = -FLT_MAX;
      panel.visible[lane] = a.visible(sequence, token_of(top + lane));
    }
    fill_panel(panel.queries, a.dtype, a.q.data, starts, queries - top, cols);
  }
  i64 end = panels[panel_count - 1].visible[PANEL - 1].end;
  for (i64 first = panels[0].visible[0].first; first < end; first += BLOCK_KEYS) {
    i64 count = std::min(BLOCK_KEYS, end - first);
    for (i64 key = 0; key < count; key++) {
      widen(a.dtype, a.k.data, a.k.start(sequence, kv_head, first + key), cols, keys + key * stride);
      widen(a.dtype, a.v.data, a.v.start(sequence, kv_head, first + key), cols, values + key * stride);
    }
    for (i64 p = 0; p < panel_count; p++) panels[p].attend(keys, values, stride, cols, first, count);
  }
  for (i64 top = 0; top < queries; top += PANEL) {
    QueryPanel& panel = panels[top / PANEL];
    float inverse[PANEL];
    i64 starts[PANEL];
    for (i64 lane = 0; lane < PANEL; lane++) {
      inverse[lane] = 1 / panel.total_weight[lane];
      starts[lane] = row_of(top + lane) * cols;
    }
    store_panel(panel.mixed, inverse, a.dtype, a.out, starts, std::min(PANEL, queries - top), cols);
  }
}

extern "C" void flash_attention(const Attention& a, Worker worker) {
  if (!a.rows) return;
  i64 queries = a.tokens * a.q.inner / a.kv_heads, all_heads = a.rows / queries;
  // Later queries see more keys, so workers take turns from the last to the first.
  for (i64 task = all_heads * ceil_div(queries, TASK_QUERIES) - 1 - worker.index; task >= 0; task -= worker.count) {
    i64 head = task % all_heads;
    attend_task(a, worker, head / a.kv_heads, head % a.kv_heads, task / all_heads * TASK_QUERIES);
  }
}
