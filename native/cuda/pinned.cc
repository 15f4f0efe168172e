#include "cuda/pinned.h"

#include <map>
#include <mutex>

#include "cuda/driver.h"

namespace rankwise::pinned {
namespace {

// A new block is allocated beside at most this many bytes of idle ones.
constexpr size_t kMaxIdle = size_t{1} << 30;

std::mutex mutex;
auto& idle = *new std::multimap<size_t, std::byte*>;
size_t idle_bytes = 0;

// Four sizes to each doubling, so that similar calls share blocks and little is wasted.
size_t capacity_for(size_t bytes) {
  size_t step = 4096;
  while (8 * step < bytes) step *= 2;
  return (bytes + step - 1) / step * step;
}

void free_idle_beyond(size_t bytes) {
  while (idle_bytes > bytes) {
    auto largest = idle.extract(std::prev(idle.end()));
    idle_bytes -= largest.key();
    cuda::driver().MemFreeHost(largest.mapped());
  }
}

}  // namespace

std::byte* acquire(size_t bytes) {
  size_t capacity = capacity_for(bytes);
  std::lock_guard lock(mutex);
  if (auto found = idle.extract(capacity)) {
    idle_bytes -= capacity;
    return found.mapped();
  }
  for (size_t kept : {kMaxIdle, size_t{0}}) {
    free_idle_beyond(kept);
    void* block = nullptr;
    if (cuda::driver().MemHostAlloc.raw(&block, capacity, cuda::kPortable) == 0) {
      return static_cast<std::byte*>(block);
    }
  }
  return nullptr;
}

void release(std::byte* block, size_t bytes) {
  std::lock_guard lock(mutex);
  idle_bytes += idle.emplace(capacity_for(bytes), block)->first;
}

}  // namespace rankwise::pinned
