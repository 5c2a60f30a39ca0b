// The threads that run a kernel together.
#pragma once
#include <sched.h>

#include <atomic>
#include <vector>

#include "simd.h"

constexpr int SCRATCH_SLOTS = 5;

struct Team {
  alignas(64) std::atomic<i64> arrivals{0};
  void* shared = nullptr;
};

struct Worker {
  i64 index, count;
  std::vector<char>* memory;
  Team* team;

  // This worker's part of `items` runs from begin to end.
  i64 begin(i64 items) const { return items * index / count; }
  i64 end(i64 items) const { return items * (index + 1) / count; }

  // Kernels last microseconds, so threads spin. They yield in the end, in case the awaited one needs this core.
  void wait_for_all() const {
    i64 until = round_up(team->arrivals.fetch_add(1, std::memory_order_acq_rel) + 1, count);
    for (i64 spins = 0; team->arrivals.load(std::memory_order_acquire) < until; spins++) {
      if (spins < 2000) _mm_pause();
      else sched_yield();
    }
  }

  // Private memory that lasts until the same slot is asked for again, with room to overrun by a vector.
  template <class T>
  T* scratch(int slot, i64 items) const {
    size_t bytes = items * sizeof(T) + 128;
    if (memory[slot].size() < bytes) memory[slot].resize(bytes);
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory[slot].data()) + 63) & ~uintptr_t(63));
  }

  float* zeros(int slot, i64 items) const {
    float* values = scratch<float>(slot, items);
    std::fill_n(values, items, 0.f);
    return values;
  }

  // The first worker's scratch, for all to use. Every worker must ask for it, once in a kernel.
  template <class T>
  T* shared(int slot, i64 items) const {
    if (index == 0) team->shared = scratch<T>(slot, items);
    wait_for_all();
    return static_cast<T*>(team->shared);
  }
};
