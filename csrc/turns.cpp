#include "turns.h"

#include <algorithm>

namespace kvplug {

Turns::Place::Place(Turns& turns, uint64_t bytes) : turns_(turns), bytes_left_(bytes) {
    const std::lock_guard lock(turns_.lock_);
    turns_.line_.push_back(this);
}

Turns::Place::~Place() {
    const std::lock_guard lock(turns_.lock_);
    turns_.leave(this);
    turns_.changed_.notify_all();
}

void Turns::Place::wait_to_move(uint64_t bytes) {
    std::unique_lock lock(turns_.lock_);
    turns_.changed_.wait(lock, [&] { return turns_.next() == this; });
    uint64_t& owed = turns_.owed_to_oldest_;
    owed = this == turns_.line_.front() ? owed - std::min(owed, bytes) : owed + bytes;
    turns_.is_repaying_ = turns_.is_repaying_ ? owed > 0 : owed >= kMostPassingBytes;
    bytes_left_ -= bytes;
    if (bytes_left_ == 0) turns_.leave(this);
    if (turns_.next() != this) turns_.changed_.notify_all();
}

const Turns::Place* Turns::next() const {
    if (line_.empty()) return nullptr;
    if (is_repaying_) return line_.front();
    return *std::min_element(line_.begin(), line_.end(),
                             [](const Place* a, const Place* b) { return a->bytes_left_ < b->bytes_left_; });
}

void Turns::leave(const Place* place) {
    if (!line_.empty() && line_.front() == place) {
        owed_to_oldest_ = 0;
        is_repaying_ = false;
    }
    line_.erase(std::remove(line_.begin(), line_.end(), place), line_.end());
}

}  // namespace kvplug
