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
// The hardware's prefetcher stops at each 4 KiB page. A prefetch past the source's end is harmless.
constexpr uint64_t kPrefetchBytes = 1024;

__attribute__((target("avx2"))) void stream_lines_avx2(char* destination, const char* source, uint64_t length) {
    for (uint64_t at = 0; at < length; at += kLineBytes) {
        __builtin_prefetch(source + at + kPrefetchBytes);
        const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + at));
        const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + at + 32));
        _mm256_stream_si256(reinterpret_cast<__m256i*>(destination + at), low);
        _mm256_stream_si256(reinterpret_cast<__m256i*>(destination + at + 32), high);
    }
}

__attribute__((target("avx512f"))) void stream_lines_avx512(char* destination, const char* source, uint64_t length) {
    for (uint64_t at = 0; at < length; at += kLineBytes) {
        __builtin_prefetch(source + at + kPrefetchBytes);
        _mm512_stream_si512(reinterpret_cast<__m512i*>(destination + at), _mm512_loadu_si512(source + at));
    }
}

// Only whole destination lines are streamed: a partly written one costs more than it saves.
template <CopyFunction stream_lines>
void streaming_copy(char* destination, const char* source, uint64_t length) {
    if (length < kLeastStreamedBytes) return plain_copy(destination, source, length);
    const uint64_t head = -reinterpret_cast<uint64_t>(destination) % kLineBytes;
    const uint64_t body = (length - head) / kLineBytes * kLineBytes;
    plain_copy(destination, source, head);
    stream_lines(destination + head, source + head, body);
    plain_copy(destination + head + body, source + head + body, length - head - body);
}

#endif

std::vector<std::pair<std::string, CopyFunction>> supported_copies() {
    std::vector<std::pair<std::string, CopyFunction>> copies;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) copies.emplace_back("avx512", streaming_copy<stream_lines_avx512>);
    if (__builtin_cpu_supports("avx2")) copies.emplace_back("avx2", streaming_copy<stream_lines_avx2>);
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
