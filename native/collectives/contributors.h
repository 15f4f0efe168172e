#pragma once

#include "comm/communicator.h"

namespace rankwise {

// The ranks whose operands make up this rank's result in allreduce, reduce or prefix.
struct Contributors {
  int first, last;

  Contributors(const Communicator& comm, const CallHeader& call) : first(0), last(comm.size - 1) {
    int skip = call.flags & kExclusive ? 1 : 0;
    if (call.kind == Kind::kReduce && comm.rank != call.root) last = -1;
    if (call.kind == Kind::kPrefix && (call.flags & kReverse)) first = comm.rank + skip;
    if (call.kind == Kind::kPrefix && !(call.flags & kReverse)) last = comm.rank - skip;
  }
  bool none() const { return first > last; }
};

}  // namespace rankwise
