#include "cpu_executor.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

namespace kvplug {
namespace {

// Threads take one tile at a time, so a thread that loses its core to the engine holds up little.
constexpr uint64_t kTileBytes = 1 << 20;
// Less than this is copied in about the time that starting a thread takes.
constexpr uint64_t kLeastBytesPerThread = 2 << 20;

struct Tile {
    const Span* span;
    uint64_t from, to;
    size_t layer;
};

std::vector<Tile> tiles_of(const Plan& plan) {
    std::vector<Tile> tiles;
    size_t layer = 0;
    for (size_t i = 0; i < plan.spans.size(); ++i) {
        const Span& span = plan.spans[i];
        layer += layer < plan.layer_ends.size() && i == plan.layer_ends[layer];
        for (uint64_t from = 0; from < span.length; from += kTileBytes) {
            tiles.push_back({&span, from, std::min(from + kTileBytes, span.length), layer});
        }
    }
    return tiles;
}

// Threads finish their tiles out of order. A layer has arrived when all of its tiles and all earlier layers have.
class TilesLeft {
  public:
    TilesLeft(const std::vector<Tile>& tiles, LayerProgress* progress) : left_(tiles.back().layer + 1), progress_(progress) {
        for (const Tile& tile : tiles) ++left_[tile.layer];
    }

    void subtract(size_t layer, size_t tiles) {
        // Otherwise the engine's threads might not see these bytes yet.
        finish_streaming();
        if (!progress_) return;
        const std::lock_guard lock(lock_);
        left_[layer] -= tiles;
        const size_t before = arrived_;
        while (arrived_ < left_.size() && left_[arrived_] == 0) ++arrived_;
        if (arrived_ > before) progress_->reach(arrived_);
    }

  private:
    std::mutex lock_;
    std::vector<size_t> left_;
    size_t arrived_ = 0;
    LayerProgress* const progress_;
};

}  // namespace

void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy, SliceScheduler* scheduler, LayerProgress* progress) {
    const PlanView view = plan.view();
    const std::vector<Tile> tiles = tiles_of(plan);
    std::atomic<size_t> next{0};
    std::optional<SliceScheduler::Entry> entry;
    // A copy that needs only one thread leaves cores for the others.
    if (scheduler && plan.span_bytes() >= 2 * kLeastBytesPerThread) entry.emplace(*scheduler, plan.span_bytes());
    TilesLeft left(tiles, progress);
    const auto work = [&] {
        size_t layer = 0, copied = 0;
        for (size_t i = next++; i < tiles.size(); i = next++, ++copied) {
            if (tiles[i].layer != layer) left.subtract(std::exchange(layer, tiles[i].layer), std::exchange(copied, 0));
            if (entry) entry->wait_to_move(tiles[i].to - tiles[i].from);
            for_each_fragment(view, *tiles[i].span, tiles[i].from, tiles[i].to, copy);
        }
        left.subtract(layer, copied);
    };

    const uint64_t wanted = std::min<uint64_t>(threads, plan.bytes() / kLeastBytesPerThread);
    std::vector<std::thread> helpers;
    helpers.reserve(wanted);
    try {
        while (helpers.size() + 1 < wanted) helpers.emplace_back(work);
    } catch (const std::system_error&) {
        // The process is at its thread limit, so the threads that did start do all the work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace kvplug
