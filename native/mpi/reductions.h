// The reductions: vector kernels for shared memory, and the matching operations for MPI.
#pragma once

#include "mpi/library.h"

namespace rankwise {

// out[i] = also[i] = a[i] op b[i]. Any of the four may be the same memory.
using Kernel = void (*)(void* out, void* also, const void* a, const void* b, size_t count);

// The kernel for the widest vectors that this processor has.
Kernel kernel_for(Op op, Type type);

// Whether MPI's own operation is used. The others run a kernel, which needs host memory.
bool is_builtin(Op op, Type type);

// Whether a CUDA-aware MPI can be given this collective's device pointers.
bool takes_device_pointers(const CallHeader& call);

Handle mpi_op_for(const CallHeader& call);

}  // namespace rankwise
