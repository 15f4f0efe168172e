// The XLA handler of every call on the CPU.
#include "api/dispatch.h"
#include "api/exports.h"
#include "handlers/xla.h"

using namespace rankwise;

RANKWISE_EXPORT XLA_FFI_Error* rw_cpu_handler(XLA_FFI_CallFrame* from) {
  if (xla::answer_query(from)) return nullptr;
  Span context;
  Frame frame = xla::read(from, context);
  xla::apply(context, frame.call);
  const char* text = execute(frame);
  return text == nullptr ? nullptr : xla::error(from, text);
}
