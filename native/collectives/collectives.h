#pragma once

#include "comm/communicator.h"

namespace rankwise {

// Records a collective call, has the ranks compare it where that is due, and moves its data.
void collective(Communicator& comm, ThreadState& thread, const Frame& frame);

}  // namespace rankwise
