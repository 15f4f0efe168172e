// The one way into a call, from XLA and from Python alike.
#pragma once

#include "base/call.h"

namespace rankwise {

// Python's part in a call: it writes the log, and it words errors.
struct Hooks {
  void (*log)(const CallHeader* call, int64_t rank);
  // The result stays valid until this thread's next call. A null `cause` is a mismatch.
  const char* (*explain)(const CallHeader* call, const char* cause);
};
void set_hooks(Hooks hooks);
void set_logging(bool on);

// Runs a call on host memory. The result is null, or the text of its error.
const char* execute(Frame& frame) noexcept;

// Its two halves: the call, which throws, and the text for the exception that is being handled.
void dispatch(Frame& frame);
const char* explain(const CallHeader& call) noexcept;

}  // namespace rankwise
