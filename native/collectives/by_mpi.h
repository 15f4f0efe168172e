// Collectives through the MPI library.
#pragma once

#include "comm/communicator.h"

namespace rankwise::by_mpi {

void compare(Communicator& comm, int64_t digest);  // Throws `Mismatch` unless all give the same.
void exchange(Communicator& comm);                 // Carries out `comm.plan`.
bool try_builtin(Communicator& comm, const Frame& frame);  // If one of MPI's collectives fits.
void reduce(Communicator& comm, const Frame& frame);
void reduce_scatter(Communicator& comm, const Frame& frame);

}  // namespace rankwise::by_mpi
