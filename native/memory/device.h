// What the logic of a call knows of a GPU. It reaches the data only through `memory.h` and MPI, so
// it is the same for every device.
#pragma once

#include <atomic>

#include "base/call.h"

namespace rankwise {

// Python sets these at start-up, before it makes the first communicator.
struct DeviceSettings {
  bool expected = false;  // Whether this rank will compute on a GPU.
  bool aware = false;     // Whether MPI takes device pointers.
  size_t piece = 4 << 20;
};
inline DeviceSettings device_settings;

// The GPU behind the call that this thread is in. The other functions are described in `memory.h`.
class Device {
 public:
  static Device* current() {
    return __builtin_expect(ever_.load(std::memory_order_relaxed), false) ? current_ : nullptr;
  }

  // Puts staging buffers in host memory in place of the frame's data.
  virtual void stage(Frame& frame) = 0;

  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void forward(Span out, const std::byte* in) = 0;
  virtual void clear(Span span) = 0;
  virtual void fetch(Span in) = 0;
  virtual void deliver(Span out) = 0;

 protected:
  Device() {
    ever_.store(true, std::memory_order_relaxed);
    current_ = this;
  }
  ~Device() { current_ = nullptr; }
  Device(const Device&) = delete;

 private:
  // A process that never uses a GPU does not pay for finding a thread's variable.
  static inline std::atomic<bool> ever_{false};
  static inline thread_local Device* current_ = nullptr;
};

}  // namespace rankwise
