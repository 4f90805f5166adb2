#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace kvplug {

// Where chunks lie while a plan copies them to or from an engine's blocks.
class ChunkMemory {
  public:
    uint64_t address() const { return address_; }
    uint64_t size() const { return size_; }
    // No copy may cross from one piece into the next.
    uint64_t piece_bytes() const { return piece_bytes_; }
    // How many bytes, from the front, a kernel can reach.
    uint64_t pinned_bytes() const { return pinned_bytes_; }
    bool is_on_device() const { return is_on_device_; }

    void check_range(uint64_t offset, uint64_t length) const {
        if (offset > size_ || length > size_ - offset) {
            throw std::invalid_argument(std::to_string(length) + " bytes at offset " + std::to_string(offset) +
                                        " lie outside the memory of " + std::to_string(size_) + " bytes");
        }
    }

  protected:
    ChunkMemory(void* address, uint64_t size, uint64_t piece_bytes, bool is_on_device)
        : address_(reinterpret_cast<uint64_t>(address)),
          size_(size),
          piece_bytes_(piece_bytes),
          is_on_device_(is_on_device) {}

    const uint64_t address_, size_, piece_bytes_;
    const bool is_on_device_;
    std::atomic<uint64_t> pinned_bytes_{0};
};

}  // namespace kvplug
