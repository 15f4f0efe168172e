// How a thread waits for another rank.
#pragma once

#include <sched.h>
#include <time.h>
#include <unistd.h>

#include <atomic>

#include "mpi/library.h"

namespace rankwise {

// Spins while an answer is likely to come at once, then yields the core, and at last sleeps.
// With more ranks than cores, the awaited rank may need this very core, so it yields at once.
class Backoff {
 public:
  void pause() {
    ++polls_;
    if (spinning()) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    } else if (suspending.load(std::memory_order_relaxed)) {
      for (++suspended;;) ::pause();
    } else if (polls_ < kYields) {
      sched_yield();
    } else {
      timespec interval{0, 20'000};
      nanosleep(&interval, nullptr);
    }
  }

  bool spinning() const { return polls_ < kSpins && !mpi.oversubscribed; }

  // Set as MPI ends. A thread that waits then sleeps for the rest of the process's life.
  static inline std::atomic<bool> suspending{false};
  static inline std::atomic<size_t> suspended{0};

 private:
  static constexpr uint64_t kSpins = 2'000, kYields = 100'000;
  uint64_t polls_ = 0;
};

// Waits for a request and returns MPI's error code.
inline int complete(Handle& request, MpiStatus& status) {
  for (Backoff backoff;; backoff.pause()) {
    int done = 0;
    int code = mpi.Test.raw(&request, &done, &status);
    if (code != 0 || done) return code;
  }
}

inline void complete(Handle& request) {
  MpiStatus status;
  if (int code = complete(request, status)) fail_in_mpi("MPI_Test", code);
}

}  // namespace rankwise
