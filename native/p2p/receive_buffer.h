// The memory that a non-blocking receive is posted with. Such a receive cannot probe first, since
// it has to match in the order of posting, and while this process is busy elsewhere.
#pragma once

#include "memory/memory.h"
#include "mpi/library.h"

namespace rankwise {

// Not every MPI tells the size of a message that it truncates, so there is room for a longer one
// than expected. A page that is never written costs nothing.
class ReceiveBuffer {
 public:
  ReceiveBuffer() = default;
  explicit ReceiveBuffer(size_t expected);
  ReceiveBuffer(ReceiveBuffer&&) = default;
  ReceiveBuffer& operator=(ReceiveBuffer&&) = default;
  ~ReceiveBuffer();

  Span span() const { return memory_.span().part(0, room_); }
  Handle post(Type type, int source, int tag, Handle comm) const;

 private:
  Buffer memory_;
  size_t room_ = 0;
  bool reusable_ = false;
};

}  // namespace rankwise
