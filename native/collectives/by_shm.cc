#include "collectives/by_shm.h"

#include <algorithm>

#include "collectives/contributors.h"
#include "memory/memory.h"
#include "mpi/reductions.h"
#include "shm/mailboxes.h"

namespace rankwise::by_shm {
namespace {

// The bytes of each lane in one round: whole cache lines, and so whole elements.
size_t lane_width(const Window& window, int lanes) { return window.piece() / lanes / 64 * 64; }

Span piece_of(Span span, size_t offset, size_t width) {
  return offset < span.bytes ? span.part(offset, std::min(width, span.bytes - offset)) : Span();
}

// Reduces the operands of the ranks `first` to `last` into `out` and `also`: `own`, and what the
// others published. Always in rank order, so every algorithm and every rank gives the same bits.
struct Fold {
  Communicator& comm;
  const CallHeader& call;
  size_t published;

  void operator()(Span out, std::byte* also, const std::byte* own, int first, int last,
                  size_t offset) const {
    auto operand = [&](int peer) {
      return peer == comm.rank ? own : comm.window.inbox(peer, published) + offset;
    };
    const std::byte* sum = operand(first);
    Kernel kernel = kernel_for(call.op, call.type);
    for (int peer = first + 1; peer <= last; ++peer) {
      kernel(out.data, peer == last ? also : out.data, sum, operand(peer),
             out.bytes / size_of(call.type));
      sum = out.data;
    }
    copy_bytes(out.data, sum, out.bytes);
  }
};

// Every rank reads every other's piece. One round, for small pieces.
void reduce_whole(Communicator& comm, int64_t digest, const CallHeader& call, Span in, Span out) {
  Contributors ranks(comm, call);
  std::byte* outbox = comm.window.outbox(in.bytes);
  comm.size == 2 ? copy_bytes(outbox, in.data, in.bytes) : mailboxes::broadcast(outbox, in);
  comm.window.barrier(digest);
  // With more than two operands, `out` may overwrite `in` before its turn.
  const std::byte* own = comm.size == 2 ? in.data : outbox;
  if (!ranks.none()) Fold{comm, call, in.bytes}(out, out.data, own, ranks.first, ranks.last, 0);
}

// Each rank reduces one slice, and writes the result over the operands that it has just read. A
// second round tells their owners, who put the `next` piece in its place if that is as long.
// Returns whether they have, which is `published` for the next piece.
bool reduce_in_slices(Communicator& comm, int64_t digest, const CallHeader& call, Span in, Span out,
                      Span next, bool published) {
  Window& window = comm.window;
  size_t width = (in.bytes + 64 * comm.size - 1) / (64 * comm.size) * 64;
  size_t start = std::min(comm.rank * width, in.bytes), end = std::min(start + width, in.bytes);
  const std::pair<size_t, size_t> other_slices[] = {{0, start}, {end, in.bytes - end}};
  auto wants = [&](int rank) { return call.kind == Kind::kAllreduce || rank == call.root; };
  auto slice_of = [&](int peer) {
    return (peer == comm.rank ? out.data : window.inbox(peer, in.bytes)) + start;
  };

  std::byte* outbox = window.outbox(in.bytes);
  for (auto [at, bytes] : other_slices) {
    if (!published) copy_bytes(outbox + at, in.data + at, bytes);
  }
  fetch(in);
  window.barrier(digest);
  // From rank 2 on, the sum would overwrite this rank's operand before its turn.
  Span sum{(comm.rank < 2 && wants(comm.rank) ? out.data : outbox) + start, end - start};
  int served = call.kind == Kind::kAllreduce ? (comm.rank + 1) % comm.size : call.root;
  Fold{comm, call, in.bytes}(sum, slice_of(served), in.data + start, 0, comm.size - 1, start);
  for (int peer = 0; peer < comm.size; ++peer) {
    if (wants(peer) && peer != served) copy_bytes(slice_of(peer), sum.data, sum.bytes);
    if (!wants(peer) && peer != comm.rank) mailboxes::take_ownership({slice_of(peer), sum.bytes});
  }
  window.barrier(digest);
  if (!wants(comm.rank)) return false;
  bool refills = next.bytes == in.bytes;
  for (auto [at, bytes] : other_slices) {
    if (refills)
      mailboxes::drain_and_refill(out.part(at, bytes), outbox + at, next.data + at, nullptr, false);
    if (!refills) copy_bytes(out.data + at, outbox + at, bytes);
  }
  return refills;
}

// The rounds of one plan. A piece is published before the same piece of a result is written, so
// this works in place.
class Exchange {
 public:
  explicit Exchange(Communicator& comm)
      : window_(comm.window),
        plan_(comm.plan),
        ranks_(comm.size),
        width_(lane_width(window_, plan_.lanes)) {
    for (const Part& part : plan_.sends) length_ = std::max(length_, part.span.bytes);
  }

  void run(int64_t digest) {
    size_t longest = length_, offset = 0, refilled = 0;
    do {
      publish(offset, refilled);
      window_.barrier(digest, length_);
      // The longest part on any rank sets the number of rounds.
      for (int peer = 0; offset == 0 && peer < ranks_; ++peer) {
        longest = std::max(longest, window_.length(peer));
      }
      for (const Part& part : plan_.receives) refilled = collect(part, offset);
      offset += width_;
    } while (offset < longest);
    keep(offset, SIZE_MAX);
    if (wrong_ != nullptr) fail_on_part(*wrong_, std::to_string(wrong_bytes_));
  }

 private:
  bool has_several_readers() const { return plan_.to_everyone && ranks_ > 2; }
  bool keeps_what_it_sends() const { return plan_.to_everyone && plan_.kept.bytes != 0; }

  // The start of a lane in a mailbox whose longest part has `length` bytes.
  std::byte* outbox(int lane) {
    size_t stride = std::min(length_, width_);
    return window_.outbox(stride * plan_.lanes) + lane * stride;
  }
  std::byte* inbox(const Part& part, size_t length) {
    size_t stride = std::min(length, width_);
    return window_.inbox(part.peer, stride * plan_.lanes) + part.lane * stride;
  }

  void keep(size_t offset, size_t bytes) {
    Span kept = piece_of(plan_.kept, offset, bytes);
    if (kept.bytes != 0) mailboxes::store(kept, plan_.own + offset, plan_.non_temporal);
  }

  // The first `refilled` bytes of the piece are there already.
  void publish(size_t offset, size_t refilled) {
    for (const Part& part : plan_.sends) {
      Span piece = piece_of(part.span, offset + refilled, width_ - refilled);
      std::byte* box = outbox(part.lane) + refilled;
      has_several_readers() ? mailboxes::broadcast(box, piece)
                            : copy_bytes(box, piece.data, piece.bytes);
    }
    size_t done = keeps_what_it_sends() ? refilled : 0;
    keep(offset + done, width_ - done);
  }

  // Returns how much of the next piece it has published, as it can between two ranks.
  size_t collect(const Part& part, size_t offset) {
    size_t length = window_.length(part.peer), refilled = 0;
    if (plan_.local_sizes && length != part.span.bytes) {
      wrong_ = &part;
      wrong_bytes_ = length;
      return 0;
    }
    Span piece = piece_of(part.span, offset, width_);
    std::byte* box = inbox(part, length);
    if (size_t following = offset + width_; following < length_ && refills(box)) {
      refilled = std::min(piece.bytes, length_ - following);
      std::byte* kept = keeps_what_it_sends() ? plan_.kept.data + following : nullptr;
      const std::byte* next = plan_.sends[0].span.data + following;
      mailboxes::drain_and_refill(piece.part(0, refilled), box, next, kept, plan_.non_temporal);
    }
    Span rest = piece.part(refilled, piece.bytes - refilled);
    has_several_readers() ? mailboxes::store(rest, box, plan_.non_temporal)
                          : mailboxes::drain(rest, box + refilled, plan_.non_temporal);
    deliver(piece);
    return refilled;
  }
  bool refills(const std::byte* box) { return plan_.lanes == 1 && box == outbox(0); }

  Window& window_;
  const Plan& plan_;
  const int ranks_;
  const size_t width_;
  size_t length_ = 0;  // Of this rank's longest part.
  const Part* wrong_ = nullptr;
  size_t wrong_bytes_ = 0;
};

}  // namespace

void reduce(Communicator& comm, int64_t digest, const Frame& frame) {
  constexpr size_t kSliceFrom = 8 << 10;
  const size_t piece = comm.window.piece();
  size_t offset = 0;
  bool published = false;
  do {
    Span in = piece_of(frame.in, offset, piece), out = piece_of(frame.out, offset, piece);
    if (frame.call.kind != Kind::kPrefix && in.bytes >= kSliceFrom) {
      Span next = piece_of(frame.in, offset + piece, piece);
      published = reduce_in_slices(comm, digest, frame.call, in, out, next, published);
    } else {
      reduce_whole(comm, digest, frame.call, in, out);
    }
    Contributors(comm, frame.call).none() ? clear(out) : deliver(out);
    offset += piece;
  } while (offset < frame.in.bytes);
}

void reduce_scatter(Communicator& comm, int64_t digest, const Frame& frame) {
  Window& window = comm.window;
  const Blocks all(frame.in, frame, comm.size);
  size_t longest = 0;
  for (int peer = 0; peer < comm.size; ++peer) longest = std::max(longest, all.bytes(peer));
  size_t width = std::min(longest, lane_width(window, comm.size)), published = width * comm.size;
  size_t offset = 0, lane = comm.rank * width;
  do {
    Blocks blocks = all;
    std::byte* outbox = window.outbox(published);
    Span own;
    for (int peer = 0; peer < comm.size; ++peer) {
      Span piece = piece_of(blocks.next(), offset, width);
      if (peer == comm.rank) fetch(own = piece);
      if (peer != comm.rank) copy_bytes(outbox + peer * width, piece.data, piece.bytes);
    }
    window.barrier(digest);
    Span out = piece_of(frame.out, offset, width);
    Fold{comm, frame.call, published}(out, out.data, own.data, 0, comm.size - 1, lane);
    for (int peer = 0; peer < comm.size; ++peer) {
      if (peer != comm.rank)
        mailboxes::take_ownership({window.inbox(peer, published) + lane, out.bytes});
    }
    deliver(out);
    offset += width;
  } while (offset < longest);
}

void exchange(Communicator& comm, int64_t digest) { Exchange(comm).run(digest); }

}  // namespace rankwise::by_shm
