// How far a load by layer has come.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace kvplug {

// The copying threads advance it, and the engine's thread waits for it.
class LayerProgress {
  public:
    size_t reached() const {
        const std::lock_guard lock(lock_);
        return reached_;
    }

    // Records that the first `layers` layers have arrived. On a GPU, it means that their copies and an event behind
    // them have been queued.
    void reach(size_t layers) {
        const std::lock_guard lock(lock_);
        if (layers > reached_) reached_ = layers;
        changed_.notify_all();
    }

    // No more layers will be reached.
    void end() {
        const std::lock_guard lock(lock_);
        has_ended_ = true;
        changed_.notify_all();
    }

    // Waits until this layer is reached or the load has ended. Returns false if the time ran out first.
    bool wait(size_t layer, double seconds) {
        std::unique_lock lock(lock_);
        return changed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return reached_ > layer || has_ended_; });
    }

  private:
    mutable std::mutex lock_;
    std::condition_variable changed_;
    size_t reached_ = 0;
    bool has_ended_ = false;
};

}  // namespace kvplug
