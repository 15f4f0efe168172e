// Joins many arrays side by side, or splits one into many, on the CPU. XLA would compile a kernel
// for each of them, which takes half a minute for a thousand.
#include "api/exports.h"
#include "handlers/xla.h"

using namespace rankwise;

// The attribute is the number of rows. Each part has that many, and the whole has them in turn.
RANKWISE_EXPORT XLA_FFI_Error* rw_fusion_handler(XLA_FFI_CallFrame* from) {
  if (xla::answer_query(from)) return nullptr;
  int64_t rows = *static_cast<int64_t*>(static_cast<XLA_FFI_Scalar*>(from->attrs.attrs[0])->value);
  bool joins = from->rets.size == 1;
  Span whole = xla::span(joins ? from->rets.rets[0] : from->args.args[0]);
  void** parts = joins ? from->args.args : from->rets.rets;
  size_t column = 0;
  for (int64_t i = 0; whole.bytes != 0 && i < (joins ? from->args.size : from->rets.size); ++i) {
    Span part = xla::span(parts[i]);
    size_t width = part.bytes / rows, stride = whole.bytes / rows;
    for (int64_t row = 0; width != 0 && row < rows; ++row) {
      std::byte *in_whole = whole.data + row * stride + column, *in_part = part.data + row * width;
      std::memcpy(joins ? in_whole : in_part, joins ? in_part : in_whole, width);
    }
    column += width;
  }
  return nullptr;
}
