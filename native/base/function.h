// A function of a library that is looked up at run time, and returns zero or an error code.
#pragma once

namespace rankwise {

// Calling it hands an error to `report`, which throws; `raw` returns the code instead.
template <void (*report)(const char* name, int code), class... Arguments>
struct Function {
  const char* name;
  int (*raw)(Arguments...) = nullptr;

  void operator()(Arguments... arguments) const {
    if (int code = raw(arguments...)) report(name, code);
  }
};

}  // namespace rankwise
