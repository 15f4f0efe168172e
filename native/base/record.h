// Structs that Python reads or writes.
#pragma once

#include <cstdint>

// Declares a struct, and keeps the text of its fields. `api/schema.cc` gives that to Python, which
// compares the names with its own when it loads the core.
#define RANKWISE_RECORD(name, ...)                                     \
  struct name {                                                        \
    __VA_ARGS__                                                        \
    static constexpr const char* kName = #name;                        \
    static constexpr const char* kFields = RANKWISE_TEXT(__VA_ARGS__); \
  }
#define RANKWISE_TEXT(...) #__VA_ARGS__
