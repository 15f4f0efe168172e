// The memory that the ranks of a communicator on one node share, and their rounds through it.
#pragma once

#include <atomic>
#include <string>

#include "mpi/library.h"

namespace rankwise {

// In a round, every rank fills a mailbox of its own, publishes it, waits until all have published,
// and reads what it needs. Each rank alternates between two mailboxes. Seeing everyone's round k+1
// shows that they have read round k, so its mailbox is free for round k+2.
class Window {
 public:
  static constexpr int kMaxRanks = 1024;

  ~Window() { close(); }
  explicit operator bool() const { return base_ != nullptr; }

  // A file of our own and not an MPI window: its pages are reserved here, so that a full /dev/shm
  // is a refusal now and not a bus error later. Rank 0 creates it. `progress` is polled while
  // waiting, or else the pending messages of this process would stall.
  bool open(const std::string& name, int rank, int size, Handle progress);
  static void unlink(const std::string& name);
  void close();

  // The most bytes in a round. Two ranks need only two boxes, so each can be twice as large.
  size_t piece() const { return size_ == 2 ? 2 * kBox : kBox; }

  // Where to put `bytes` for the coming round.
  std::byte* outbox(size_t bytes) { return payload(rank_, round_ + 1, bytes); }

  // Publishes the outbox, and waits for all. Throws `Mismatch` unless all give the same digest.
  void barrier(int64_t digest, size_t length = 0) {
    Mailbox& own = mailbox(rank_, ++round_);
    own.digest = digest;
    own.length = length;
    own.round.store(round_, std::memory_order_release);
    bool agreed = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const Mailbox& theirs = mailbox(peer, round_);
      if (theirs.round.load(std::memory_order_acquire) != round_) await(theirs);
      agreed &= theirs.digest == digest;
    }
    if (!agreed) throw Mismatch();
  }

  // What `peer` gave to `outbox(bytes)` and to `barrier` in the last round.
  std::byte* inbox(int peer, size_t bytes) { return payload(peer, round_, bytes); }
  size_t length(int peer) { return mailbox(peer, round_).length; }

 private:
  static constexpr size_t kBox = 128 << 10;  // With its source and target, it fits in L2.

  struct alignas(128) Mailbox {
    std::atomic<uint64_t> round;
    int64_t digest;
    size_t length;
    alignas(32) std::byte small[32];  // Arrives in the cache line of the flag.
  };

  Mailbox& mailbox(int rank, uint64_t round) { return base_[2 * rank + round % 2]; }
  std::byte* payload(int rank, uint64_t round, size_t bytes) {
    if (bytes <= sizeof Mailbox::small) return mailbox(rank, round).small;
    // Two ranks swap boxes in every round, so each writes to lines that it has just read and
    // still holds. That is twice as fast between cores that share no cache. It also means that
    // they cannot read their own outbox after the round.
    size_t box = size_ == 2 ? 2 * (rank ^ (round % 2)) : 2 * rank + round % 2;
    return reinterpret_cast<std::byte*>(base_ + 2 * size_) + box * kBox;
  }
  size_t bytes() const { return 2 * size_ * (sizeof(Mailbox) + kBox); }
  void await(const Mailbox& box) const;

  Mailbox* base_ = nullptr;
  int rank_ = 0, size_ = 0;
  uint64_t round_ = 0;
  Handle progress_ = 0;
};

}  // namespace rankwise
