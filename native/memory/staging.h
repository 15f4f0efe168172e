// Staging buffers: host copies of a call's operand and result. Their pieces cross on the stream
// while the call works on other pieces.
#pragma once

#include <map>
#include <vector>

#include "cuda/driver.h"
#include "memory/device.h"

namespace rankwise::cuda {

// A span on the device and the host memory that stages it, which is empty if there is none.
struct StagingBuffer {
  Stream stream = nullptr;
  Span device, host;

  size_t offset_of(const std::byte* staged) const { return staged - host.data; }
  std::byte* original(const std::byte* staged) const { return device.data + offset_of(staged); }
};

// Downloads what is asked for and one piece more, so that it keeps ahead of each of several
// places that are read in turns, and an operand that is not read stays where it is.
class Download : public StagingBuffer {
 public:
  ~Download();
  void fetch(size_t offset, size_t bytes);  // Returns when they have arrived.

 private:
  struct Piece {
    Event event = nullptr;  // Null until it has started.
    bool arrived = false;
  };
  std::vector<Piece> pieces_;
};

// Uploads finished parts as soon as enough of them adjoin to make a piece.
class Upload : public StagingBuffer {
 public:
  void deliver(size_t offset, size_t bytes);
  void skip(size_t offset, size_t bytes);  // They are written on the device.
  void finish();                           // Starts all that is left.

 private:
  void start(size_t from, size_t to);

  std::map<size_t, size_t> waiting_;             // The start of each run, by its end.
  std::vector<std::pair<size_t, size_t>> done_;  // Starts and ends.
};

}  // namespace rankwise::cuda
