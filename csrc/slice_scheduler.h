// Decides which of several copies moves its next slice.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace kvplug {

// The copy with the fewest bytes left goes first, so that a short one does not wait for a long one to end.
// The oldest cannot starve: once others have passed it by kMostPassingBytes, it moves as many bytes itself.
//
// This is not left to Python, where each slice would have to win the GIL back from a busy engine.
class SliceScheduler {
  public:
    static constexpr uint64_t kMostPassingBytes = 256 << 20;

    // One copy's entry among the running copies. Its threads may share it.
    class Entry {
      public:
        Entry(SliceScheduler& scheduler, uint64_t bytes);
        ~Entry();
        Entry(const Entry&) = delete;
        Entry& operator=(const Entry&) = delete;

        // Blocks until the copy may move these bytes. With its last bytes it leaves, so that the next copy
        // starts while they are still on their way.
        void wait_to_move(uint64_t bytes);

      private:
        friend class SliceScheduler;
        SliceScheduler& scheduler_;
        uint64_t bytes_left_;
    };

  private:
    const Entry* next() const;
    void leave(const Entry* entry);

    std::mutex lock_;
    std::condition_variable changed_;
    std::vector<const Entry*> copies_;  // the oldest first
    uint64_t owed_to_oldest_ = 0;
    bool is_repaying_ = false;
};

}  // namespace kvplug
