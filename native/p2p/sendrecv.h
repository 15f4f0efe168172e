// The blocking point-to-point calls: send, recv and sendrecv.
#pragma once

#include "comm/communicator.h"

namespace rankwise {

void sendrecv(Communicator& comm, ThreadState& thread, const Frame& frame);

}  // namespace rankwise
