#include "p2p/dtype_check.h"

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>

#include "memory/memory.h"
#include "p2p/messages.h"

namespace rankwise::dtype_check {
namespace {

constexpr int kTag = 32767;  // On the communicator of collectives, whose own tags are small.
constexpr size_t kMaxKept = 4096;
// A descriptor is sent first, but MPI does not order the messages of two communicators.
constexpr std::chrono::milliseconds kMaxLag(1);

struct Descriptor {
  int source, tag;
  size_t data_hash;
  Dtypes dtypes;
};

std::mutex mutex;
auto& arrived = *new std::map<int64_t, std::deque<Descriptor>>;  // By slot.

size_t hash_of(Span data) { return std::hash<std::string_view>()({data.as<char>(), data.bytes}); }

Dtypes from_end(const Frame& frame, size_t position) {
  Dtypes dtypes;
  const auto* end = reinterpret_cast<const char*>(frame.list + frame.list_size);
  std::memcpy(dtypes.text, end - position * sizeof dtypes, sizeof dtypes);
  return dtypes;
}

void keep(std::deque<Descriptor>& kept, const Descriptor& descriptor) {
  if (kept.size() == kMaxKept) kept.pop_front();
  kept.push_back(descriptor);
}

// Returns whether there was one.
bool receive_one(const Communicator& comm, int source, std::deque<Descriptor>& kept) {
  int found = 0;
  Handle message = 0;
  MpiStatus status;
  mpi.Improbe(mpi_source(source), kTag, comm.collective_comm, &found, &message, &status);
  if (!found) return false;
  Descriptor descriptor;
  mpi.Mrecv(&descriptor, sizeof descriptor, mpi.type(Type::kByte), &message, &status);
  keep(kept, descriptor);
  return true;
}

}  // namespace

Dtypes of_sent(const Frame& frame) { return from_end(frame, 2); }
Dtypes of_like(const Frame& frame) { return from_end(frame, 1); }

void announce(const Communicator& comm, const Frame& frame, int dest, int tag, Span data) {
  Buffer on_host(data);
  Descriptor descriptor{comm.rank, tag, hash_of(on_host.span()), of_sent(frame)};
  if (dest == comm.rank) {
    std::lock_guard lock(mutex);
    return keep(arrived[frame.call.slot], descriptor);
  }
  Span bytes{reinterpret_cast<std::byte*>(&descriptor), sizeof descriptor};
  send_buffered(bytes, Type::kByte, dest, kTag, comm.collective_comm);
}

void verify(const Communicator& comm, const CallHeader& call, const Dtypes& like, int source,
            int tag, Span data) {
  const size_t data_hash = hash_of(data);
  auto pairs = [&](const Descriptor& descriptor) {
    return descriptor.source == source && descriptor.tag == tag &&
           descriptor.data_hash == data_hash;
  };
  auto agrees = [&](const Descriptor& descriptor) {
    return pairs(descriptor) && std::strcmp(descriptor.dtypes.text, like.text) == 0;
  };
  std::lock_guard lock(mutex);
  std::deque<Descriptor>& kept = arrived[call.slot];
  auto found = std::find_if(kept.begin(), kept.end(), agrees);
  auto deadline = std::chrono::steady_clock::now() + kMaxLag;
  while (found == kept.end() && source != comm.rank) {
    bool late = std::chrono::steady_clock::now() > deadline, more = receive_one(comm, source, kept);
    found = more && agrees(kept.back()) ? kept.end() - 1 : kept.end();
    if (late && !more) break;
  }
  if (found != kept.end()) return void(kept.erase(found));
  found = std::find_if(kept.begin(), kept.end(), pairs);
  if (found == kept.end()) return;
  Dtypes sent = found->dtypes;
  kept.erase(found);
  if (data.bytes == 0) return;
  fail("the message from rank ", source, " holds ", sent.text, ", but like holds ", like.text,
       ". Give like the sender's dtypes. It is an array or a pytree of arrays, and not a shape.");
}

void discard(const Communicator& comm, int64_t slot) {
  if (!comm.check) return;
  std::lock_guard lock(mutex);
  while (comm.has_mpi && comm.ready && receive_one(comm, kAnySource, arrived[slot])) {
  }
  arrived.erase(slot);
}

}  // namespace rankwise::dtype_check
