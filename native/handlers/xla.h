// Reading XLA's call frame. This uses the C interface: one array attribute and a few buffers cost
// less to read by hand than through the C++ bindings, and a small call is little else.
#pragma once

#include <cstring>

#include "base/call.h"
#include "xla/ffi/api/c_api.h"

namespace rankwise::xla {

// XLA first calls a handler to ask for its version.
inline bool answer_query(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;  // The name of its type depends on the jaxlib.
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return true;
}

inline XLA_FFI_Error* error(XLA_FFI_CallFrame* frame, const char* text) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, text,
                                 XLA_FFI_Error_Code_FAILED_PRECONDITION};
  return frame->api->XLA_FFI_Error_Create(&args);
}

inline Span span(void* argument) {
  const auto* buffer = static_cast<XLA_FFI_Buffer*>(argument);
  size_t bytes = 1;  // Python widens what is smaller.
  switch (buffer->dtype) {
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      bytes = 2;
      break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      bytes = 4;
      break;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      bytes = 8;
      break;
    case XLA_FFI_DataType_C128:
      bytes = 16;
      break;
    default:
      break;
  }
  for (int64_t axis = 0; axis < buffer->rank; ++axis) bytes *= buffer->dims[axis];
  return {static_cast<std::byte*>(buffer->data), bytes};
}

// The operands are (data, [control], [context], token) and the results (data, [control], token).
// The attribute is a `CallHeader` followed by its list. The context is the two int32 of `kDynamic`.
inline Frame read(XLA_FFI_CallFrame* from, Span& context) {
  const auto* attribute = static_cast<XLA_FFI_Array*>(from->attrs.attrs[0]);
  Frame frame;
  std::memcpy(&frame.call, attribute->data, sizeof(CallHeader));
  frame.list = static_cast<const int64_t*>(attribute->data) + kHeaderWords;
  frame.list_size = attribute->size - kHeaderWords;

  int64_t operands = from->args.size - 1;
  if (frame.call.flags & kDynamic) context = span(from->args.args[--operands]);
  frame.in = span(from->args.args[0]);
  frame.out = span(from->rets.rets[0]);
  if (operands > 1) frame.control_in = span(from->args.args[1]);
  if (from->rets.size > 2) frame.control_out = span(from->rets.rets[1]);
  return frame;
}

// `context` is empty or in host memory.
inline void apply(Span context, CallHeader& call) {
  if (context.data == nullptr) return;
  call.slot = context.as<int32_t>()[0];
  call.site = context.as<int32_t>()[1];
}

}  // namespace rankwise::xla
