#include "stream_copy.h"

#include <cstring>
#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvplug {
namespace {

void plain_copy(char* destination, const char* source, uint64_t length) { std::memcpy(destination, source, length); }

#ifdef __x86_64__

constexpr uint64_t kLineBytes = 64;
constexpr uint64_t kLeastStreamedBytes = 512;
constexpr uint64_t kPageBytes = 4096;
constexpr uint64_t kStepBytes = 2 * kLineBytes;

__attribute__((target("avx2"))) inline void stream_step_avx2(char* destination, const char* source) {
    constexpr int kCount = kStepBytes / sizeof(__m256i);
    __m256i values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + i);
    for (int i = 0; i < kCount; ++i) _mm256_stream_si256(reinterpret_cast<__m256i*>(destination) + i, values[i]);
}

__attribute__((target("avx512f"))) inline void stream_step_avx512(char* destination, const char* source) {
    const __m512i low = _mm512_loadu_si512(source), high = _mm512_loadu_si512(source + kLineBytes);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(destination), low);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(destination + kLineBytes), high);
}

// Only whole destination lines are streamed: a partly written one costs more than it saves.
// The hardware prefetches within a page only, so reading several pages in turn can keep more loads in flight.
template <void (*stream_step)(char*, const char*), uint64_t kPagesAtOnce>
inline void streaming_copy(char* destination, const char* source, uint64_t length) {
    if (length < kLeastStreamedBytes) return plain_copy(destination, source, length);
    uint64_t at = -reinterpret_cast<uint64_t>(destination) % kLineBytes;
    plain_copy(destination, source, at);
    for (; length - at >= kPagesAtOnce * kPageBytes; at += kPagesAtOnce * kPageBytes) {
        for (uint64_t step = at; step < at + kPageBytes; step += kStepBytes) {
            for (uint64_t page = 0; page < kPagesAtOnce * kPageBytes; page += kPageBytes) {
                stream_step(destination + step + page, source + step + page);
            }
        }
    }
    for (; length - at >= kStepBytes; at += kStepBytes) stream_step(destination + at, source + at);
    plain_copy(destination + at, source + at, length - at);
}

// `flatten` compiles the loops above into each of these two functions, for that function's instruction set.
__attribute__((target("avx2"), flatten)) void copy_avx2(char* destination, const char* source, uint64_t length) {
    // On Zen 3, a load waits for a store at the same offset in another page: four at once run at a third of the speed.
    streaming_copy<stream_step_avx2, 1>(destination, source, length);
}

__attribute__((target("avx512f"), flatten)) void copy_avx512(char* destination, const char* source, uint64_t length) {
    streaming_copy<stream_step_avx512, 4>(destination, source, length);
}

#endif

std::vector<std::pair<std::string, CopyFunction>> supported_copies() {
    std::vector<std::pair<std::string, CopyFunction>> copies;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) copies.emplace_back("avx512", copy_avx512);
    if (__builtin_cpu_supports("avx2")) copies.emplace_back("avx2", copy_avx2);
#endif
    copies.emplace_back("memcpy", plain_copy);
    return copies;
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const auto& copy : supported_copies()) names.push_back(copy.first);
    return names;
}

CopyFunction copy_function(const std::string& instruction_set) {
    for (const auto& [name, function] : supported_copies()) {
        if (name == instruction_set) return function;
    }
    throw std::invalid_argument("this CPU cannot copy with '" + instruction_set + "'");
}

void finish_streaming() {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

}  // namespace kvplug
