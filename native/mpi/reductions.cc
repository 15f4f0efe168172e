#include "mpi/reductions.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/simd.h"

namespace rankwise {
namespace {

#define X(name, element, ...) element(),
using Elements = decltype(std::tuple{RANKWISE_TYPES(X)});
#undef X

template <Op op, class T>
constexpr bool kDefined = op == Op::kSum || op == Op::kProd ||
                          ((op == Op::kMax || op == Op::kMin) && std::is_arithmetic_v<T>) ||
                          ((op == Op::kAnd || op == Op::kOr || op == Op::kXor) &&
                           std::is_integral_v<T>);

// Every case is commutative to the bit, because MPI swaps the operands from rank to rank.
template <Op op, class T>
[[gnu::always_inline]] inline T combine(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::make_unsigned_t<decltype(a + b)>;
    if constexpr (op == Op::kSum) return static_cast<T>(Wrapping(a) + Wrapping(b));
    if constexpr (op == Op::kProd) return static_cast<T>(Wrapping(a) * Wrapping(b));
    if constexpr (op == Op::kMax) return a > b ? a : b;
    if constexpr (op == Op::kMin) return a < b ? a : b;
    if constexpr (op == Op::kAnd) return a & b;
    if constexpr (op == Op::kOr) return a | b;
    if constexpr (op == Op::kXor) return a ^ b;
  } else if constexpr (!std::is_floating_point_v<T>) {
    if constexpr (op == Op::kSum) return {a.re + b.re, a.im + b.im};
    if constexpr (op == Op::kProd) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  } else if constexpr (op == Op::kSum) {
    return a + b;
  } else if constexpr (op == Op::kProd) {
    return a * b;
  } else {
    // The two choices differ only for zeros of unlike sign, where +0 counts as the larger.
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    T one = (op == Op::kMax ? a > b : a < b) ? a : b;
    T other = (op == Op::kMax ? b > a : b < a) ? b : a;
    Bits x, y;
    std::memcpy(&x, &one, sizeof x);
    std::memcpy(&y, &other, sizeof y);
    x = op == Op::kMax ? x & y : x | y;
    std::memcpy(&one, &x, sizeof x);
    return std::isunordered(a, b) ? std::numeric_limits<T>::quiet_NaN() : one;
  }
}

// One loop, compiled once for each instruction set.
#define RANKWISE_KERNEL(name, target)                                                   \
  template <Op op, class T>                                                             \
  target void name(void* out, void* also, const void* a, const void* b, size_t count) { \
    _Pragma("omp simd") for (size_t i = 0; i < count; ++i) {                            \
      T result = combine<op>(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]); \
      static_cast<T*>(out)[i] = result;                                                 \
      static_cast<T*>(also)[i] = result;                                                \
    }                                                                                   \
  }

RANKWISE_KERNEL(baseline, )
RANKWISE_KERNEL(avx2, RANKWISE_AVX2)
RANKWISE_KERNEL(avx512, RANKWISE_AVX512)

struct Reduction {
  Kernel kernel = nullptr;
  Reducer* reducer = nullptr;
};

template <size_t index>
Reduction choose() {
  constexpr Op op = static_cast<Op>(index / kTypeCount);
  using T = std::tuple_element_t<index % kTypeCount, Elements>;
  if constexpr (kDefined<op, T>) {
    static const Kernel best = widest<Kernel>(baseline<op, T>, avx2<op, T>, avx512<op, T>);
    return {best,
            [](void* in, void* both, int* count, void*) { best(both, both, in, both, *count); }};
  } else {
    return {};
  }
}

template <size_t... indices>
std::array<Reduction, sizeof...(indices)> choose_all(std::index_sequence<indices...>) {
  return {choose<indices>()...};
}

const auto reductions = choose_all(std::make_index_sequence<kOpCount * kTypeCount>());

size_t index_of(Op op, Type type) {
  size_t index = static_cast<size_t>(op) * kTypeCount + static_cast<size_t>(type);
  if (index >= reductions.size() || reductions[index].kernel == nullptr) {
    fail("the core has no such reduction. Reinstall rankwise.");
  }
  return index;
}

}  // namespace

Kernel kernel_for(Op op, Type type) { return reductions[index_of(op, type)].kernel; }

// MPI libraries differ on the rest: on NaN and zeros in max and min, on overflow in narrow
// integers, on the order of unsigned ones, and on bool.
bool is_builtin(Op op, Type type) {
  bool wide_signed = type == Type::kI32 || type == Type::kI64;
  bool wide_unsigned = type == Type::kU32 || type == Type::kU64;
  bool inexact =
      type == Type::kF32 || type == Type::kF64 || type == Type::kC64 || type == Type::kC128;
  if (op == Op::kSum) return wide_signed || wide_unsigned || inexact;
  return (op == Op::kMax || op == Op::kMin) && wide_signed;
}

// Our own kernels and a user's run on the host. Open MPI has no GPU form of MPI_Reduce_scatter.
bool takes_device_pointers(const CallHeader& call) {
  if (!has(call.kind, kReduction) || has(call.kind, kRequest)) return true;
  return call.kind != Kind::kReduceScatter && is_builtin(call.op, call.type);
}

Handle mpi_op_for(const CallHeader& call) {
  if (call.op == Op::kUser) {
    // Read from the mpi4py object, so that an op that was freed is MPI's null op.
    Handle handle = 0;
    std::memcpy(&handle, object(call.object), mpi.handle_bytes);
    return handle;
  }
  if (is_builtin(call.op, call.type)) {
    return call.op == Op::kSum ? mpi.sum : call.op == Op::kMax ? mpi.max : mpi.min;
  }
  static std::array<std::once_flag, kOpCount * kTypeCount> once;
  static std::array<Handle, kOpCount * kTypeCount> handles;
  size_t index = index_of(call.op, call.type);
  std::call_once(once[index],
                 [&] { mpi.Op_create(reductions[index].reducer, 1, &handles[index]); });
  return handles[index];
}

}  // namespace rankwise
