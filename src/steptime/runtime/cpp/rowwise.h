// The small kernels between a decode step's matrix products. Outputs are contiguous.
#pragma once
#include "worker.h"

// An input of shape [outer, inner, cols], whose last dimension is contiguous. Strides count elements.
struct Rows {
  void* data;
  i64 inner, outer_stride, inner_stride;

  i64 start(i64 row) const { return row / inner * outer_stride + row % inner * inner_stride; }

  template <class T>
  const T* at(i64 row) const {
    return static_cast<const T*>(data) + start(row);
  }
};

// The first fields of each kernel's arguments.
struct RowKernel {
  DType dtype;
  void* out;
  i64 rows, cols;

  // Calls body(the output's row, its number) for this worker's rows.
  template <class Body>
  void for_rows(Worker worker, Body body) const {
    typed(dtype, out, [&](auto* to) {
      for (i64 row = worker.begin(rows), end = worker.end(rows); row < end; row++) body(to + row * cols, row);
    });
  }
};

struct Copy : RowKernel {
  Rows x;
};

extern "C" void copy(const Copy& a, Worker worker) {
  a.for_rows(worker, [&]<class T>(T* to, i64 row) { std::memcpy(to, a.x.at<T>(row), a.cols * sizeof(T)); });
}

struct Binary : RowKernel {
  Rows x, y;

  template <class Function>
  void apply(Worker worker, Function function) const {
    for_rows(worker, [&]<class T>(T* to, i64 row) {
      const T *a = x.at<T>(row), *b = y.at<T>(row);
      for (i64 i = 0, left = cols; left > 0; i += 8, left -= 8)
        store_up_to8(to + i, function(load_up_to8(a + i, left), load_up_to8(b + i, left)), left);
    });
  }
};

extern "C" void add(const Binary& a, Worker worker) {
  a.apply(worker, [](__m256 x, __m256 y) { return x + y; });
}

extern "C" void swiglu(const Binary& a, Worker worker) {
  a.apply(worker, [](__m256 gate, __m256 up) { return gate / (splat(1) + exp8(-gate)) * up; });
}

struct RmsNorm : RowKernel {
  Rows x;
  void* weight;  // null for none
  double eps;
};

extern "C" void rms_norm(const RmsNorm& a, Worker worker) {
  a.for_rows(worker, [&]<class T>(T* to, i64 row) {
    const T *x = a.x.at<T>(row), *weight = static_cast<const T*>(a.weight);
    __m256 squares = {};
    for (i64 i = 0, left = a.cols; left > 0; i += 8, left -= 8)
      squares += load_up_to8(x + i, left) * load_up_to8(x + i, left);
    __m256 scale = splat(1 / std::sqrt(sum(squares) / a.cols + a.eps));
    for (i64 i = 0, left = a.cols; left > 0; i += 8, left -= 8) {
      __m256 normed = load_up_to8(x + i, left) * scale;
      store_up_to8(to + i, weight ? normed * load_up_to8(weight + i, left) : normed, left);
    }
  });
}

// x is [tokens, heads, cols]; cos and sin are [angle_rows, cols / 2], and repeat over a batch.
struct Rope : RowKernel {
  Rows x;
  const float *cos, *sin;
  i64 angle_rows;
};

extern "C" void rope(const Rope& a, Worker worker) {
  i64 half = a.cols / 2;
  a.for_rows(worker, [&]<class T>(T* to, i64 row) {
    const T* x = a.x.at<T>(row);
    i64 angles = row / a.x.inner % a.angle_rows * half;
    for (i64 i = 0, left = half; left > 0; i += 8, left -= 8) {
      __m256 first = load_up_to8(x + i, left), second = load_up_to8(x + half + i, left);
      __m256 cos = load_up_to8(a.cos + angles + i, left), sin = load_up_to8(a.sin + angles + i, left);
      store_up_to8(to + i, first * cos - second * sin, left);
      store_up_to8(to + half + i, second * cos + first * sin, left);
    }
  });
}

// Indices are read at replay, where Python cannot check them, so one out of range gives NaN.
struct Gather : RowKernel {
  void* table;
  const i64* indices;
  i64 table_rows;
};

extern "C" void gather(const Gather& a, Worker worker) {
  a.for_rows(worker, [&]<class T>(T* to, i64 row) {
    i64 index = a.indices[row];
    if (index < 0 || index >= a.table_rows) std::memset(to, 0xFF, a.cols * sizeof(T));
    else std::memcpy(to, static_cast<const T*>(a.table) + index * a.cols, a.cols * sizeof(T));
  });
}

// k and v are [batch * tokens, heads, cols]; the caches are contiguous [batch, heads, capacity, cols].
struct StoreKv {
  DType dtype;
  void *k_cache, *v_cache;
  Rows k, v;
  const i64* positions;
  i64 batch, tokens, capacity, cols;
};

extern "C" void store_kv(const StoreKv& a, Worker worker) {
  i64 heads = a.k.inner, rows = a.batch * a.tokens * heads;
  typed(a.dtype, a.k_cache, [&]<class T>(T* k_cache) {
    for (i64 row = worker.begin(rows), end = worker.end(rows); row < end; row++) {
      i64 token = row / heads, position = a.positions[token];
      if (position < 0 || position >= a.capacity) continue;
      i64 slot = ((token / a.tokens * heads + row % heads) * a.capacity + position) * a.cols;
      std::memcpy(k_cache + slot, a.k.at<T>(row), a.cols * sizeof(T));
      std::memcpy(static_cast<T*>(a.v_cache) + slot, a.v.at<T>(row), a.cols * sizeof(T));
    }
  });
}
