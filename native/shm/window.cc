#include "shm/window.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "mpi/backoff.h"

namespace rankwise {
namespace {

// MPI needs shared memory too, and takes its pages only when it first touches them.
bool reserve([[maybe_unused]] int file, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  struct statvfs space;
  if (fstatvfs(file, &space) != 0) return false;
  bool unlimited = space.f_blocks == 0;
  return (unlimited || space.f_bavail * space.f_frsize >= 4 * bytes) &&
         posix_fallocate(file, 0, bytes) == 0;
#else
  return ftruncate(file, bytes) == 0;
#endif
}

}  // namespace

bool Window::open(const std::string& name, int rank, int size, Handle progress) {
  rank_ = rank;
  size_ = size;
  progress_ = progress;
  int file = shm_open(name.c_str(), rank == 0 ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, 0600);
  if (file < 0) return false;
  if (rank != 0 || reserve(file, bytes())) {
    void* base = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (base != MAP_FAILED) base_ = static_cast<Mailbox*>(base);
  }
  ::close(file);
  return base_ != nullptr;
}

void Window::unlink(const std::string& name) { shm_unlink(name.c_str()); }

void Window::close() {
  if (base_ != nullptr) munmap(base_, bytes());
  base_ = nullptr;
}

void Window::await(const Mailbox& box) const {
  Backoff backoff;
  for (unsigned polls = 1; box.round.load(std::memory_order_acquire) != round_; ++polls) {
    if (!backoff.spinning() && polls % 4 == 0) {
      int found = 0;
      MpiStatus status;
      mpi.Iprobe(static_cast<int>(mpi.any_source), static_cast<int>(mpi.any_tag), progress_, &found,
                 &status);
    }
    backoff.pause();
  }
}

}  // namespace rankwise
