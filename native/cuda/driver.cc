#include "cuda/driver.h"

#include <dlfcn.h>

namespace rankwise::cuda {
namespace {

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fail("NVIDIA's driver cannot be loaded (", dlerror(),
         "). Add the folder of libcuda.so.1 to LD_LIBRARY_PATH.");
  }
  Driver table;
  auto find = [&](auto& function) {
    function.raw = reinterpret_cast<decltype(function.raw)>(dlsym(library, function.name));
    if (function.raw == nullptr) {
      fail("libcuda.so.1 has no ", function.name, ". Install a newer driver from NVIDIA.");
    }
  };
#define X(function, ...) find(table.function);
  RANKWISE_CUDA_FUNCTIONS(X)
#undef X
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load();
  return table;
}

void fail_in_driver(const char* name, int code) {
  const char* text = nullptr;
  driver().GetErrorString.raw(code, &text);
  fail(name, " failed with CUDA error ", code, " (", text != nullptr ? text : "unknown",
       "). The fault may be an earlier kernel's: run with CUDA_LAUNCH_BLOCKING=1 to find it.");
}

}  // namespace rankwise::cuda
