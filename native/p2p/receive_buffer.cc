#include "p2p/receive_buffer.h"

#include <mutex>
#include <vector>

#include "p2p/messages.h"

namespace rankwise {
namespace {

constexpr size_t kSlack = 64 << 10;
constexpr size_t kTail = 2;  // A gap, and the byte after it.

// Short receives all get this much. Their buffers are reused, since malloc would map them anew.
constexpr size_t kStandardRoom = 1 << 20, kMaxIdle = 64;
std::mutex mutex;
auto& idle = *new std::vector<Buffer>;

// `room` bytes, a gap and one more. Open MPI's ob1 copies a whole message to contiguous memory,
// whatever the count. It unpacks into any other datatype, and then truncates as the standard says.
Handle type_with_gap(size_t room) {
  TypedCount body(Type::kByte, room);
  return struct_type(body.count, body.type, room + 1, 1, mpi.type(Type::kByte));
}

}  // namespace

ReceiveBuffer::ReceiveBuffer(size_t expected) : room_(2 * expected + kSlack) {
  reusable_ = room_ <= kStandardRoom && Device::current() == nullptr;  // Pinned pages do cost.
  if (reusable_) {
    room_ = kStandardRoom;
    std::lock_guard lock(mutex);
    if (!idle.empty()) {
      memory_ = std::move(idle.back());
      idle.pop_back();
      return;
    }
  }
  memory_ = Buffer(room_ + kTail);
}

ReceiveBuffer::~ReceiveBuffer() {
  if (!reusable_ || memory_.span().data == nullptr) return;
  std::lock_guard lock(mutex);
  if (idle.size() < kMaxIdle) idle.push_back(std::move(memory_));
}

Handle ReceiveBuffer::post(Type type, int source, int tag, Handle comm) const {
  if (!mpi.overruns) return post_receive(span(), type, source, tag, comm);
  static const Handle standard = type_with_gap(kStandardRoom);
  Handle request = 0, gapped = room_ == kStandardRoom ? standard : type_with_gap(room_);
  mpi.Irecv(span().data, 1, gapped, mpi_source(source), mpi_tag(tag), comm, &request);
  if (gapped != standard) mpi.Type_free(&gapped);
  return request;
}

}  // namespace rankwise
