#include "checksum.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvplug {
namespace {

#ifdef __x86_64__

constexpr uint64_t kAvx512Segments = 8, kAvx2Segments = 4;

// Two segments to a register. Besides the wider multiplies, reading eight pages at once hides the memory's latency.
__attribute__((target("avx512f,avx512dq"))) uint64_t group_checksum_avx512(const char* data, uint64_t number) {
    using Words = uint64_t __attribute__((vector_size(64)));
    constexpr int kPairs = kAvx512Segments / 2;
    uint64_t lanes[kAvx512Segments][4];
    for (uint64_t i = 0; i < kAvx512Segments; ++i) xxh64::begin(lanes[i], number + i);
    Words pairs[kPairs];
    memcpy(pairs, lanes, sizeof pairs);
    for (uint64_t at = 0; at < kSegmentBytes; at += 32) {
#pragma GCC unroll 4
        for (int i = 0; i < kPairs; ++i) {
            const char* first = data + 2 * i * kSegmentBytes + at;
            const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first));
            const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first + kSegmentBytes));
            const auto words = reinterpret_cast<Words>(_mm512_mask_broadcast_i64x4(_mm512_castsi256_si512(low), 0xF0, high));
            const Words sum = pairs[i] + words * xxh64::kPrime2;
            pairs[i] = (sum << 31 | sum >> 33) * xxh64::kPrime1;
        }
    }
    memcpy(lanes, pairs, sizeof lanes);
    uint64_t sum = 0;
    for (const auto& segment : lanes) sum += xxh64::avalanche(xxh64::merge(segment) + kSegmentBytes);
    return sum;
}

using FourWords = uint64_t __attribute__((vector_size(32)));

// AVX2 multiplies only 32-bit halves. The compiler's workaround takes three multiplies, and this one takes two.
__attribute__((target("avx2"))) inline FourWords multiply_avx2(FourWords words, uint64_t factor) {
    const auto halves = reinterpret_cast<__m256i>(words);
    const auto low = reinterpret_cast<FourWords>(_mm256_mul_epu32(halves, _mm256_set1_epi64x(factor)));
    const auto crossed = reinterpret_cast<FourWords>(_mm256_mullo_epi32(halves, _mm256_set1_epi64x(xxh64::rotate(factor, 32))));
    return low + ((crossed + (crossed << 32)) & 0xFFFFFFFF00000000);
}

// One segment to a register.
__attribute__((target("avx2"))) uint64_t group_checksum_avx2(const char* data, uint64_t number) {
    uint64_t lanes[kAvx2Segments][4];
    for (uint64_t i = 0; i < kAvx2Segments; ++i) xxh64::begin(lanes[i], number + i);
    FourWords states[kAvx2Segments];
    memcpy(states, lanes, sizeof states);
    // The hardware prefetches within a page only. Asking for memory past the end does no harm.
    uintptr_t ahead = reinterpret_cast<uintptr_t>(data) + kAvx2Segments * kSegmentBytes;
    for (uint64_t at = 0; at < kSegmentBytes; at += 32, ahead += 128) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead));
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64));
#pragma GCC unroll 4
        for (uint64_t i = 0; i < kAvx2Segments; ++i) {
            FourWords words;
            memcpy(&words, data + i * kSegmentBytes + at, sizeof words);
            const FourWords sum = states[i] + multiply_avx2(words, xxh64::kPrime2);
            states[i] = multiply_avx2(sum << 31 | sum >> 33, xxh64::kPrime1);
        }
    }
    memcpy(lanes, states, sizeof lanes);
    uint64_t sum = 0;
    for (const auto& segment : lanes) sum += xxh64::avalanche(xxh64::merge(segment) + kSegmentBytes);
    return sum;
}

#endif

// The checksum of `count` whole segments. `number` is the number of the first.
uint64_t segments_checksum(const char* data, uint64_t count, uint64_t number) {
    uint64_t sum = 0, done = 0;
#ifdef __x86_64__
    for (; __builtin_cpu_supports("avx512dq") && count - done >= kAvx512Segments; done += kAvx512Segments) {
        sum += group_checksum_avx512(data + done * kSegmentBytes, number + done);
    }
    for (; __builtin_cpu_supports("avx2") && count - done >= kAvx2Segments; done += kAvx2Segments) {
        sum += group_checksum_avx2(data + done * kSegmentBytes, number + done);
    }
#endif
    for (; done < count; ++done) sum += segment_checksum(data + done * kSegmentBytes, kSegmentBytes, number + done);
    return sum;
}

}  // namespace

uint64_t checksum(const std::vector<std::pair<const char*, uint64_t>>& pieces) {
    char straddling[kSegmentBytes];
    uint64_t sum = 0, number = 0, gathered = 0;
    for (auto [data, length] : pieces) {
        while (length > 0) {
            uint64_t taken = smaller(length, kSegmentBytes - gathered);
            if (taken == kSegmentBytes) {
                const uint64_t count = length / kSegmentBytes;
                sum += segments_checksum(data, count, number);
                number += count;
                taken *= count;
            } else {
                memcpy(straddling + gathered, data, taken);
                gathered = (gathered + taken) % kSegmentBytes;
                if (gathered == 0) sum += segment_checksum(straddling, kSegmentBytes, number++);
            }
            data += taken;
            length -= taken;
        }
    }
    return gathered == 0 ? sum : sum + segment_checksum(straddling, gathered, number);
}

}  // namespace kvplug
