// Page-locked host memory, which a GPU copies to and from while the host works. Locking pages
// takes far longer than copying them, so blocks are kept for later calls.
#pragma once

#include <cstddef>

namespace rankwise::pinned {

// Needs a current CUDA context. The result is null if the driver has no more to give.
std::byte* acquire(size_t bytes);

// From any thread, with the same `bytes`.
void release(std::byte* block, size_t bytes);

}  // namespace rankwise::pinned
