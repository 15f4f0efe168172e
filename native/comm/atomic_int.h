#pragma once

#include <atomic>
#include <cstdint>

namespace rankwise {

// An integer that a call writes and the monitor's thread reads. Its release stores and acquire
// loads are plain moves on x86.
class AtomicInt {
 public:
  void operator=(int64_t value) { value_.store(value, std::memory_order_release); }
  operator int64_t() const { return value_.load(std::memory_order_acquire); }

 private:
  std::atomic<int64_t> value_{0};
};

}  // namespace rankwise
