// How a call fails.
#pragma once

#include <stdexcept>
#include <string>

namespace rankwise {

// The text says the cause and the remedy. `explain` adds which call it was.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown on every rank of a communicator at once.
struct Mismatch {};

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::string text;
  auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  throw Failure(text);
}

}  // namespace rankwise
