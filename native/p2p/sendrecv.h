// The blocking point-to-point calls: send, recv and sendrecv.
#pragma once

#include "comm/communicator.h"

namespace rankwise {

void sendrecv(Communicator& comm, ThreadState& thread, const Frame& frame);

// `_primitives/constant_leaves.py` says what this is for.
void check_tangents(const Frame& frame);

}  // namespace rankwise
