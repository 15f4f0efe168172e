// With RANKWISE_CHECK=1, the receiver of a message on an `rw.Comm` compares its dtypes.
//
// The message itself stays plain, since mpi4py may be at either end. So a descriptor goes ahead of
// it on another communicator, and is paired with it by source, tag and a hash of the data. A
// message without a descriptor passes, and a descriptor without a message is ignored.
#pragma once

#include "comm/communicator.h"

namespace rankwise::dtype_check {

// As in "float32, int32", padded with zeros. Python puts these at the end of a call's list.
struct Dtypes {
  char text[48] = {};
};
Dtypes of_sent(const Frame& frame);
Dtypes of_like(const Frame& frame);

// The dtypes of a derivative follow from those of its message.
inline bool applies(const Communicator& comm, const CallHeader& call) {
  return comm.check && comm.owned && !(call.flags & kDerivative);
}

void announce(const Communicator& comm, const Frame& frame, int dest, int tag, Span data);

// `data` is in host memory.
void verify(const Communicator& comm, const CallHeader& call, const Dtypes& like, int source,
            int tag, Span data);

// Drops the descriptors of a communicator that is about to be freed.
void discard(const Communicator& comm, int64_t slot);

}  // namespace rankwise::dtype_check
