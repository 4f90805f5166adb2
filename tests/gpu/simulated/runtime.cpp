// A test double of the CUDA runtime, with two devices whose memory is the host's.
//
// Nothing runs until some thread waits. Then streams take turns in a seeded random order that only events constrain,
// until that wait is over. It stands in for kernel.cu too, and runs the kernels' real bodies.
//
// It also has the costs that harm an engine. Pinning takes time, under the lock that every other call needs, and device
// memory. A copy with pageable memory keeps that lock until its stream has run.
#define KVPLUG_SIM_ITSELF
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "kernel.h"
#include "kernel_body.h"

struct Operation {
    std::function<void()> run;
    std::shared_ptr<bool> after;
};
struct Stream {
    int device;
    std::deque<Operation> queue;
};
struct Event {
    int device;
    std::shared_ptr<bool> happened;
};

namespace {

constexpr int kDevices = 2, kHost = -1;
constexpr unsigned char kJunk = 0xEE;
// For each byte that is registered, the device keeps 8 bytes of page table for 4,096.
constexpr size_t kRegisteredBytesPerTableByte = 512;
using Clock = std::chrono::steady_clock;

struct Range {
    size_t size;
    int device;
    char* mapped = nullptr;  // where devices see registered host memory, which is not where the host does
    bool is_adopted = false;
    bool is_host_allocation = false;
};
using Ranges = std::map<const char*, Range>;

struct State {
    std::mutex lock;
    std::mt19937 chance{0};
    std::vector<Stream*> streams;
    Ranges reachable, registered;
    std::map<std::string, std::pair<int, cudaError_t>> failures;
    std::map<std::string, long> calls;
    cudaError_t sticky = cudaSuccess;
    bool capturing = false, capture_broken = false;
    unsigned contexts = 0;
    long free_bytes = 0, pinning_ns_per_mib = 0;
    std::vector<std::pair<Clock::time_point, Clock::time_point>> pinnings;  // when the lock was held for them
    std::vector<const void*> copied_to;                                     // by DMA, in the order of queueing
}& sim = *new State;  // never destroyed, since threads may outlive main

std::atomic<void (*)()> before_waiting{nullptr};

thread_local int current = 0;
thread_local bool has_context = false;
thread_local cudaError_t last = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

enum Kind { kNeedsNoContext, kPlain, kUnsafeInCapture };

template <class Body>
cudaError_t call(const char* name, Kind kind, Body&& body) {
    const std::lock_guard lock(sim.lock);
    ++sim.calls[name];
    cudaError_t result = cudaSuccess;
    if (auto found = sim.failures.find(name); found != sim.failures.end() && found->second.first-- <= 0) {
        result = found->second.second;
    } else if (kind == kUnsafeInCapture && sim.capturing && capture_mode != cudaStreamCaptureModeRelaxed) {
        sim.capture_broken = true;
        result = cudaErrorStreamCaptureUnsupported;
    } else if (kind == kNeedsNoContext || !sim.sticky) {
        if (kind != kNeedsNoContext) sim.contexts |= 1 << current, has_context = true;
        result = body();
    }
    if (!result && kind != kNeedsNoContext) result = sim.sticky;
    if (result) last = result;
    return result;
}

const Ranges::value_type* holding(const Ranges& ranges, const void* address, size_t size) {
    const char* at = static_cast<const char*>(address);
    auto found = ranges.upper_bound(at);
    if (found == ranges.begin()) return nullptr;
    --found;
    return at + size <= found->first + found->second.size ? &*found : nullptr;
}

bool overlaps(const Ranges& ranges, const void* address, size_t size) {
    const char* at = static_cast<const char*>(address);
    auto found = ranges.lower_bound(at + size);
    return found != ranges.begin() && (--found)->first + found->second.size > at;
}

bool is_on_device(const void* address, size_t size) {
    const auto* range = holding(sim.reachable, address, size);
    return range && range->second.device != kHost;
}

bool kernel_can_reach(int device, const void* address, size_t size) {
    const auto* range = holding(sim.reachable, address, size);
    if (range && (range->second.device == device || range->second.device == kHost)) return true;
    sim.sticky = cudaErrorIllegalAddress;
    return false;
}

void run_until(const std::function<bool()>& is_over) {
    while (!is_over()) {
        std::vector<Stream*> ready;
        for (Stream* stream : sim.streams) {
            if (!stream->queue.empty() && (!stream->queue[0].after || *stream->queue[0].after)) ready.push_back(stream);
        }
        if (ready.empty()) abort();  // a real GPU would hang
        auto& queue = ready[sim.chance() % ready.size()]->queue;
        if (queue[0].run) queue[0].run();
        queue.pop_front();
    }
}

void run_all() {
    run_until([] { return std::all_of(sim.streams.begin(), sim.streams.end(), [](auto* s) { return s->queue.empty(); }); });
}

cudaError_t enqueue(Stream* stream, std::function<void()> work) {
    if (!stream) return cudaErrorInvalidValue;
    if (stream->device != current) return cudaErrorInvalidResourceHandle;
    stream->queue.push_back({[work] { if (!sim.sticky) work(); }, nullptr});
    return cudaSuccess;
}

// Wholly in one allocation or registration, or wholly outside all.
bool is_copyable(const void* address, size_t size) {
    return holding(sim.reachable, address, size) || holding(sim.registered, address, size) ||
           !(overlaps(sim.reachable, address, size) || overlaps(sim.registered, address, size));
}

bool is_pageable(const void* address, size_t size) {
    return !is_on_device(address, size) && !holding(sim.registered, address, size);
}

cudaError_t enqueue_copy(void* to, const void* from, size_t size, bool reads_at_once, Stream* stream) {
    if (!is_copyable(to, size) || !is_copyable(from, size)) return cudaErrorInvalidValue;
    sim.copied_to.push_back(to);
    const cudaError_t result =
        reads_at_once
            ? enqueue(stream, [to, data = std::string(static_cast<const char*>(from), size)] { data.copy((char*)to, data.size()); })
            : enqueue(stream, [=] { memcpy(to, from, size); });
    if (!result && (is_pageable(to, size) || is_pageable(from, size))) {
        ++sim.calls["copies that blocked"];
        run_until([&] { return stream->queue.empty(); });
    }
    return result;
}

bool is_of_kind(const void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    return is_on_device(to, size) == bool(kind & 1) && is_on_device(from, size) == bool(kind & 2);
}

cudaError_t pin(void* address, size_t size, bool is_mapped, bool is_host_allocation) {
    if (overlaps(sim.registered, address, size)) return cudaErrorHostMemoryAlreadyRegistered;
    if (long(size / kRegisteredBytesPerTableByte) > sim.free_bytes) return cudaErrorMemoryAllocation;
    char* mapped = static_cast<char*>(mremap(address, 0, size, MREMAP_MAYMOVE));
    if (mapped == MAP_FAILED) return cudaErrorInvalidValue;
    sim.free_bytes -= size / kRegisteredBytesPerTableByte;
    sim.registered[static_cast<char*>(address)] = {size, kHost, mapped, false, is_host_allocation};
    if (is_mapped) sim.reachable[mapped] = {size, kHost};
    return cudaSuccess;
}

// Returns its size, or 0 if it was not pinned.
size_t unpin(void* address) {
    const auto node = sim.registered.extract(static_cast<char*>(address));
    if (!node) return 0;
    sim.reachable.erase(node.mapped().mapped);
    sim.free_bytes += node.mapped().size / kRegisteredBytesPerTableByte;
    return munmap(node.mapped().mapped, node.mapped().size), node.mapped().size;
}

void take_pinning_time(size_t size) {
    const Clock::time_point began = Clock::now();
    std::this_thread::sleep_for(std::chrono::nanoseconds(sim.pinning_ns_per_mib * (size >> 20)));
    if (size >> 20) sim.pinnings.emplace_back(began, Clock::now());
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

cudaError_t cudaGetLastError() {
    const std::lock_guard lock(sim.lock);
    const cudaError_t error = sim.sticky ? sim.sticky : last;
    last = cudaSuccess;
    return error;
}

const char* cudaGetErrorString(cudaError_t error) {
    thread_local std::string text;
    return (text = "simulated cuda error " + std::to_string(error)).c_str();
}

int cuCtxGetCurrent(void** context) { return *context = has_context ? &sim : nullptr, 0; }

cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    return call(__func__, kNeedsNoContext, [&] {
        if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
        sim.contexts |= 1 << (current = device), has_context = true;
        return cudaSuccess;
    });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    return call(__func__, kPlain, [&] { return *lowest = 0, *highest = -5, cudaSuccess; });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
    return call(__func__, kPlain, [&] {
        // Any other would take turns with the legacy stream, and so with the engine.
        if (flags != cudaStreamNonBlocking) return cudaErrorInvalidValue;
        return sim.streams.push_back(*stream = new Stream{current, {}}), cudaSuccess;
    });
}

// What is queued still runs, so the stream is kept.
cudaError_t cudaStreamDestroy(cudaStream_t) { return call(__func__, kPlain, [] { return cudaSuccess; }); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return call(__func__, kPlain, [&] { return *event = new Event{current, nullptr}, cudaSuccess; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return call(__func__, kPlain, [&] { return delete event, cudaSuccess; }); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
        const auto happened = event->happened = std::make_shared<bool>(false);
        return stream->queue.push_back({[happened] { *happened = true; }, nullptr}), cudaSuccess;
    });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return call(__func__, kPlain, [&] {
        return event ? stream->queue.push_back({nullptr, event->happened}), cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (const auto hook = before_waiting.load()) hook();
    return call(__func__, kUnsafeInCapture, [&] {
        return run_until([&] { return !event->happened || *event->happened; }), cudaSuccess;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return call(__func__, kUnsafeInCapture, [&] { return run_until([&] { return stream->queue.empty(); }), cudaSuccess; });
}

cudaError_t cudaMalloc(void** address, size_t size) {
    return call(__func__, kUnsafeInCapture, [&] {
        *address = memset(aligned_alloc(4096, size + -size % 4096), kJunk, size);
        return sim.reachable[static_cast<char*>(*address)] = {size, current}, cudaSuccess;
    });
}

cudaError_t cudaFree(void* address) {
    return call(__func__, kUnsafeInCapture, [&] {
        run_all();
        return sim.reachable.erase(static_cast<char*>(address)) ? free(address), cudaSuccess : cudaErrorInvalidValue;
    });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return call(__func__, kPlain, [&] { return *free = *total = sim.free_bytes, cudaSuccess; });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
    return call(__func__, kUnsafeInCapture, [&] {
        *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        return pin(*address, size, flags & cudaHostAllocMapped, true);
    });
}

cudaError_t cudaFreeHost(void* address) {
    return call(__func__, kUnsafeInCapture, [&] {
        run_all();
        const size_t size = unpin(address);
        return size ? munmap(address, size), cudaSuccess : cudaErrorInvalidValue;
    });
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned flags) {
    return call(__func__, kUnsafeInCapture, [&] {
        return take_pinning_time(size), pin(address, size, flags & cudaHostRegisterMapped, false);
    });
}

cudaError_t cudaHostUnregister(void* address) {
    return call(__func__, kUnsafeInCapture, [&] {
        const size_t size = unpin(address);
        return take_pinning_time(size), size ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
    });
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* address, unsigned) {
    return call(__func__, kPlain, [&] {
        const auto* range = holding(sim.registered, address, 1);
        if (!range) return cudaErrorInvalidValue;
        return *mapped = range->second.mapped + (static_cast<char*>(address) - range->first), cudaSuccess;
    });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        return is_on_device(address, size) ? enqueue(stream, [=] { memset(address, value, size); }) : cudaErrorInvalidValue;
    });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        return is_of_kind(to, from, size, kind) ? enqueue_copy(to, from, size, false, stream) : cudaErrorInvalidValue;
    });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind kind, cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        if (width > std::min(to_pitch, from_pitch) || std::max(to_pitch, from_pitch) > INT32_MAX) return cudaErrorInvalidPitchValue;
        const bool to_host = kind == cudaMemcpyDeviceToHost;
        const size_t host_bytes = (rows - 1) * (to_host ? to_pitch : from_pitch) + width;
        if (kind != cudaMemcpyDeviceToDevice && !is_copyable(to_host ? to : from, host_bytes)) return cudaErrorInvalidValue;
        for (size_t row = 0; row < rows; ++row) {
            char* row_to = static_cast<char*>(to) + row * to_pitch;
            const char* row_from = static_cast<const char*>(from) + row * from_pitch;
            if (!is_of_kind(row_to, row_from, width, kind)) return cudaErrorInvalidValue;
            if (const cudaError_t error = enqueue_copy(row_to, row_from, width, false, stream)) return error;
        }
        return cudaSuccess;
    });
}

cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* sizes, size_t count,
                                 cudaMemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                                 cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        if (!stream || !count || attribute_count != 1 || firsts[0] != 0 || !attributes->srcAccessOrder) return cudaErrorInvalidValue;
        std::vector<size_t> order(count);
        for (size_t i = 0; i < count; ++i) order[i] = i;
        std::shuffle(order.begin(), order.end(), sim.chance);
        for (const size_t i : order) {
            const bool early = attributes->srcAccessOrder == cudaMemcpySrcAccessOrderAny;
            if (const cudaError_t error = enqueue_copy(to[i], from[i], sizes[i], early, stream)) return error;
        }
        return cudaSuccess;
    });
}

// For tests.

bool sim_is_removed(const char* file, int line) {
    const char* removed = getenv("KVPLUG_SIM_REMOVE");
    return removed && std::string(strrchr(file, '/') + 1) + ":" + std::to_string(line) == removed;
}

void sim_reset(unsigned seed) {
    const std::lock_guard lock(sim.lock);
    if (sim.sticky) sim.registered.clear();  // as a new process would find it
    sim.sticky = cudaErrorIllegalAddress;  // what is left over must not run
    run_all();
    sim.chance.seed(seed), sim.failures.clear(), sim.calls.clear();
    sim.sticky = last = cudaSuccess, sim.capturing = sim.capture_broken = false, sim.contexts = 0;
    sim.free_bytes = 1L << 36, sim.pinning_ns_per_mib = 0, sim.pinnings.clear(), sim.copied_to.clear();
}

void sim_set_costs(long free_bytes, long pinning_ns_per_mib) {
    const std::lock_guard lock(sim.lock);
    sim.free_bytes = free_bytes, sim.pinning_ns_per_mib = pinning_ns_per_mib, sim.pinnings.clear();
}

// Of the time from the first pinning or unpinning since sim_set_costs to the last, the share in which one had the lock.
double sim_share_locked() {
    const std::lock_guard lock(sim.lock);
    std::chrono::duration<double> held{0};
    for (const auto& [began, ended] : sim.pinnings) held += ended - began;
    return held / (sim.pinnings.back().second - sim.pinnings.front().first);
}

// The first copy that was queued to this range, and the last, counted among all since the reset.
void sim_copies_to(const char* address, size_t size, long* first, long* last) {
    const std::lock_guard lock(sim.lock);
    *first = *last = -1;
    for (size_t i = 0; i < sim.copied_to.size(); ++i) {
        if (sim.copied_to[i] < address || sim.copied_to[i] >= address + size) continue;
        if (*first < 0) *first = i;
        *last = i;
    }
}

// Calls `hook`, without the lock, before each wait for an event. It can hold a thread back.
void sim_before_waiting(void (*hook)()) { before_waiting = hook; }

void sim_adopt(char* address, size_t size, int device) {
    const std::lock_guard lock(sim.lock);
    sim.reachable[address] = {size, device, nullptr, true};
}

// After `skipped` more calls, every call of that name fails.
void sim_fail(const char* name, int skipped, cudaError_t error) {
    const std::lock_guard lock(sim.lock);
    error ? void(sim.failures[name] = {skipped, error}) : void(sim.failures.erase(name));
}

void sim_keep_busy(cudaStream_t stream, int operations) {
    const std::lock_guard lock(sim.lock);
    stream->queue.resize(stream->queue.size() + operations);
}

// Returns whether the capture has survived so far.
bool sim_capture(bool capturing) {
    const std::lock_guard lock(sim.lock);
    return sim.capturing = capturing, !sim.capture_broken;
}

void sim_run_all() {
    const std::lock_guard lock(sim.lock);
    run_all();
}

long sim_count(const char* name) {
    const std::lock_guard lock(sim.lock);
    if (!strcmp(name, "contexts")) return sim.contexts;
    if (!strcmp(name, "free bytes")) return sim.free_bytes;
    if (!strcmp(name, "registrations") || !strcmp(name, "host allocations")) {
        return std::count_if(sim.registered.begin(), sim.registered.end(),
                             [&](const auto& range) { return range.second.is_host_allocation == (name[0] == 'h'); });
    }
    if (strcmp(name, "allocations")) return sim.calls[name];
    return std::count_if(sim.reachable.begin(), sim.reachable.end(),
                         [](const auto& range) { return range.second.device != kHost && !range.second.is_adopted; });
}

// -1 unless the memory is a device's, and this thread has that device's context.
int sim_current_device_of(void* address, size_t size) {
    const std::lock_guard lock(sim.lock);
    const auto* range = holding(sim.reachable, address, size);
    return range && has_context && range->second.device == current ? current : -1;
}
}
#pragma GCC visibility pop

namespace kvplug {

cudaError_t launch_copy_kernel(PlanView plan, uint32_t thread_blocks, cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        return enqueue(stream, [=] {
            const auto reach = [&](const void* address, size_t size) { return kernel_can_reach(stream->device, address, size); };
            if (!reach(plan.regions, plan.region_count * sizeof(Region)) || !reach(plan.blocks, sizeof(int64_t)) ||
                !reach(plan.spans, plan.span_count * sizeof(Span))) {
                return;
            }
            for (const Span* span = plan.spans; span < plan.spans + plan.span_count; ++span) {
                for_each_fragment(plan, *span, 0, span->length, [&](char* to, char* from, uint64_t size) {
                    reach(to, size), reach(from, size);
                });
            }
            const uint32_t threads = thread_blocks * kThreadsPerBlock;
            for (uint32_t thread = 0; thread < threads && !sim.sticky; ++thread) run_kernel_thread(plan, thread, threads);
        });
    });
}

cudaError_t launch_checksum_kernel(const char* data, uint64_t length, unsigned long long* sum, uint32_t thread_blocks,
                                   cudaStream_t stream) {
    return call(__func__, kPlain, [&] {
        return enqueue(stream, [=] {
            if (!kernel_can_reach(stream->device, data, length) || !kernel_can_reach(stream->device, sum, sizeof *sum)) return;
            const uint32_t threads = thread_blocks * kThreadsPerBlock;
            for (uint32_t thread = 0; thread < threads; ++thread) *sum += run_checksum_thread(data, length, thread, threads);
        });
    });
}

}  // namespace kvplug
