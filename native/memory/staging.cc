#include "memory/staging.h"

#include <algorithm>

namespace rankwise::cuda {

Download::~Download() {
  for (const Piece& piece : pieces_) {
    if (piece.event != nullptr) driver().EventDestroy.raw(piece.event);
  }
}

void Download::fetch(size_t offset, size_t bytes) {
  const size_t width = device_settings.piece;
  pieces_.resize((host.bytes + width - 1) / width);
  size_t first = offset / width, last = (offset + bytes - 1) / width;
  for (size_t index = first; index <= last + 1 && index < pieces_.size(); ++index) {
    Event& event = pieces_[index].event;
    if (event != nullptr) continue;
    size_t start = index * width;
    driver().MemcpyDtoHAsync(host.data + start, device.data + start,
                             std::min(width, host.bytes - start), stream);
    driver().EventCreate(&event, kDisableTiming);
    driver().EventRecord(event, stream);
  }
  for (size_t index = first; index <= last; ++index) {
    if (!pieces_[index].arrived) driver().EventSynchronize(pieces_[index].event);
    pieces_[index].arrived = true;
  }
}

void Upload::start(size_t from, size_t to) {
  driver().MemcpyHtoDAsync(device.data + from, host.data + from, to - from, stream);
}

void Upload::deliver(size_t offset, size_t bytes) {
  auto before = waiting_.extract(offset);
  size_t from = before ? before.mapped() : offset, to = offset + bytes;
  if (to - from < device_settings.piece) {
    waiting_.emplace(to, from);
    return;
  }
  start(from, to);
  skip(from, to - from);
}

void Upload::skip(size_t offset, size_t bytes) { done_.emplace_back(offset, offset + bytes); }

void Upload::finish() {
  skip(host.bytes, 0);
  std::sort(done_.begin(), done_.end());
  size_t reached = 0;
  for (auto [from, to] : done_) {
    if (from > reached) start(reached, from);
    reached = std::max(reached, to);
  }
}

}  // namespace rankwise::cuda
