#include "slice_scheduler.h"

#include <algorithm>

namespace kvplug {

SliceScheduler::Entry::Entry(SliceScheduler& scheduler, uint64_t bytes) : scheduler_(scheduler), bytes_left_(bytes) {
    const std::lock_guard lock(scheduler_.lock_);
    scheduler_.copies_.push_back(this);
}

SliceScheduler::Entry::~Entry() {
    const std::lock_guard lock(scheduler_.lock_);
    scheduler_.leave(this);
    scheduler_.changed_.notify_all();
}

void SliceScheduler::Entry::wait_to_move(uint64_t bytes) {
    std::unique_lock lock(scheduler_.lock_);
    scheduler_.changed_.wait(lock, [&] { return scheduler_.next() == this; });
    uint64_t& owed = scheduler_.owed_to_oldest_;
    owed = this == scheduler_.copies_.front() ? owed - std::min(owed, bytes) : owed + bytes;
    scheduler_.is_repaying_ = scheduler_.is_repaying_ ? owed > 0 : owed >= kMostPassingBytes;
    bytes_left_ -= bytes;
    if (bytes_left_ == 0) scheduler_.leave(this);
    if (scheduler_.next() != this) scheduler_.changed_.notify_all();
}

const SliceScheduler::Entry* SliceScheduler::next() const {
    if (copies_.empty()) return nullptr;
    if (is_repaying_) return copies_.front();
    return *std::min_element(copies_.begin(), copies_.end(),
                             [](const Entry* a, const Entry* b) { return a->bytes_left_ < b->bytes_left_; });
}

void SliceScheduler::leave(const Entry* entry) {
    if (!copies_.empty() && copies_.front() == entry) {
        owed_to_oldest_ = 0;
        is_repaying_ = false;
    }
    copies_.erase(std::remove(copies_.begin(), copies_.end(), entry), copies_.end());
}

}  // namespace kvplug
