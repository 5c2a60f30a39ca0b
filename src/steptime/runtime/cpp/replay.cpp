// Runs a list of kernel calls on OpenMP's threads, which torch shares, with a barrier after each call.
#include <omp.h>

#include "attention.h"
#include "flash_attention.h"
#include "gemm.h"
#include "gemv.h"
#include "rowwise.h"

// Every field of a kernel's arguments is 8 bytes wide, so Python packs them as a flat list (library.py).
struct Call {
  void (*kernel)(const i64 (&)[23], Worker);
  i64 arguments[23];
};

extern "C" void replay(const Call* calls, i64 count, i64 threads) {
  Team team;
#pragma omp parallel num_threads(threads)
  {
    thread_local std::vector<char> memory[SCRATCH_SLOTS];
    Worker worker{omp_get_thread_num(), omp_get_num_threads(), memory, &team};
    for (i64 i = 0; i < count; i++) {
      if (i) worker.wait_for_all();
      calls[i].kernel(calls[i].arguments, worker);
    }
  }
}
