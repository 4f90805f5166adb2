#include "cpu_executor.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <system_error>
#include <thread>

namespace kvplug {
namespace {

// Threads take tiles as they go, so one that loses its core to the engine holds up little.
constexpr uint64_t kTileBytes = 1 << 20;
// Less than this is copied in about the time that starting a thread takes.
constexpr uint64_t kLeastBytesPerThread = 2 << 20;

struct Tile {
    const Span* span;
    uint64_t from, to;
};

std::vector<Tile> tiles_of(const Plan& plan) {
    std::vector<Tile> tiles;
    for (const Span& span : plan.spans) {
        for (uint64_t from = 0; from < span.length; from += kTileBytes) {
            tiles.push_back({&span, from, std::min(from + kTileBytes, span.length)});
        }
    }
    return tiles;
}

}  // namespace

void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy, SliceScheduler* scheduler) {
    const PlanView view = plan.view();
    const std::vector<Tile> tiles = tiles_of(plan);
    std::atomic<size_t> next{0};
    std::optional<SliceScheduler::Entry> entry;
    // A copy that needs only one thread leaves cores for the others.
    if (scheduler && plan.span_bytes() >= 2 * kLeastBytesPerThread) entry.emplace(*scheduler, plan.span_bytes());
    const auto work = [&] {
        for (size_t i = next++; i < tiles.size(); i = next++) {
            if (entry) entry->wait_to_move(tiles[i].to - tiles[i].from);
            for_each_fragment(view, *tiles[i].span, tiles[i].from, tiles[i].to, copy);
        }
        finish_streaming();
    };

    const uint64_t wanted = std::min<uint64_t>(threads, plan.bytes() / kLeastBytesPerThread);
    std::vector<std::thread> helpers;
    helpers.reserve(wanted);
    try {
        while (helpers.size() + 1 < wanted) helpers.emplace_back(work);
    } catch (const std::system_error&) {
        // At the process's thread limit: those that did start do all the work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace kvplug
