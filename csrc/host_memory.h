#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace kvplug {

// Host memory that copies go to and come from. It does not own the bytes.
//
// It is pinned a piece at a time, from the front: pinning holds a driver lock that stalls the engine's launches.
class HostMemory {
  public:
    HostMemory(void* address, uint64_t size, uint64_t piece_bytes);
    ~HostMemory() { unpin(); }

    uint64_t address() const { return address_; }
    uint64_t size() const { return size_; }
    uint64_t piece_bytes() const { return piece_bytes_; }
    uint64_t pinned_bytes() const { return pinned_bytes_; }
    void check_range(uint64_t offset, uint64_t length) const;

    // Gives the range physical pages. It changes no byte, so copies may run meanwhile.
    void fault_in(uint64_t offset, uint64_t length) const;
    void pin_next_piece(int device);
    // No GPU copy may be running.
    void unpin() noexcept;

  private:
    const uint64_t address_, size_, piece_bytes_;
    std::atomic<uint64_t> pinned_bytes_{0};
    std::mutex pinning_;
    int pinning_device_ = 0;
};

}  // namespace kvplug
