#pragma once

#include <mutex>

#include "chunk_memory.h"

namespace kvplug {

// Creates shared memory whose size can never change, and returns its descriptor. If one process could shrink it, the
// others would die of SIGBUS. Python has these calls only if it was built against a recent glibc, and conda-forge's is
// not.
int create_sealed_memory(const std::string& name, uint64_t size);

// A shared mapping of a file, aligned so that it can have huge pages. The kernel seldom aligns a mapping by itself.
class AlignedMapping {
  public:
    AlignedMapping(int descriptor, uint64_t size);
    AlignedMapping(const AlignedMapping&) = delete;
    AlignedMapping& operator=(const AlignedMapping&) = delete;
    ~AlignedMapping();

    void* address() const;

  private:
    void* room_;
    uint64_t room_bytes_;
    int process_;
};

// Host memory that copies go to and come from. It does not own the bytes.
//
// It is pinned a piece at a time, from the front: pinning holds a driver lock that stalls the engine's launches.
class HostMemory : public ChunkMemory {
  public:
    HostMemory(void* address, uint64_t size, uint64_t piece_bytes);
    ~HostMemory() { unpin(); }

    // Gives the range physical pages. It changes no byte, so copies may run meanwhile.
    void fault_in(uint64_t offset, uint64_t length) const;
    // Like fault_in, but with huge pages, in an AlignedMapping. Returns false if the kernel cannot do that (before
    // Linux 6.1), or has no huge pages to give.
    bool allocate_huge_pages(uint64_t offset, uint64_t length) const;
    void pin_next_piece(int device);
    // No GPU copy may be running during these two.
    void unpin_last_piece() noexcept;
    void unpin() noexcept {
        while (pinned_bytes_) unpin_last_piece();
    }

  private:
    std::mutex pinning_;
    int pinning_device_ = 0;
};

}  // namespace kvplug
