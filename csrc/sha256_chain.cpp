#include "sha256_chain.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace kvplug {

#ifdef __x86_64__
namespace {

constexpr size_t kBlockBytes = 64;

// FIPS 180-4, section 4.2.2.
alignas(16) constexpr uint32_t kRounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

// `message` is padded to whole blocks. The instructions keep the words a to h as ABEF and CDGH.
// Each instruction waits for the one before it, so the CPU has time to run `meanwhile` beside every block.
template <typename Work>
__attribute__((target("sha,sse4.1"))) Digest hash_blocks(const std::vector<char>& message, Work meanwhile) {
    const __m128i big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
    __m128i abef = _mm_set_epi32(0x6a09e667, 0xbb67ae85, 0x510e527f, 0x9b05688c);
    __m128i cdgh = _mm_set_epi32(0x3c6ef372, 0xa54ff53a, 0x1f83d9ab, 0x5be0cd19);
    for (size_t at = 0; at < message.size(); at += kBlockBytes) {
        const auto* block = reinterpret_cast<const __m128i*>(message.data() + at);
        const __m128i abef_before = abef, cdgh_before = cdgh;
        __m128i words[4];  // the last 16 of the schedule
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) {
            __m128i& four = words[i % 4];
            if (i < 4) {
                four = _mm_shuffle_epi8(_mm_loadu_si128(block + i), big_endian);
            } else {
                const __m128i latest = words[(i + 3) % 4], seventh = _mm_alignr_epi8(latest, words[(i + 2) % 4], 4);
                four = _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(four, words[(i + 1) % 4]), seventh), latest);
            }
            const __m128i sums = _mm_add_epi32(four, _mm_load_si128(reinterpret_cast<const __m128i*>(kRounds) + i));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(sums, 8));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
        meanwhile();
    }
    const __m128i reversed = _mm_set_epi64x(0x0001020304050607, 0x08090a0b0c0d0e0f);
    Digest digest;
    auto* halves = reinterpret_cast<__m128i*>(digest.data());
    _mm_storeu_si128(halves, _mm_shuffle_epi8(_mm_unpackhi_epi64(cdgh, abef), reversed));
    _mm_storeu_si128(halves + 1, _mm_shuffle_epi8(_mm_unpacklo_epi64(cdgh, abef), reversed));
    return digest;
}

}  // namespace

bool has_sha256() {
    static const bool has = [] {
        unsigned eax, ebx, ecx, edx;
        return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA) && __builtin_cpu_supports("sse4.1");
    }();
    return has;
}

std::vector<Digest> sha256_chain(const std::string& marker, Digest digest, size_t count, size_t piece, const ReadData& read) {
    if (!has_sha256()) throw std::invalid_argument("no SHA instructions");
    std::vector<Digest> digests(count);
    if (digests.empty()) return digests;

    // All the messages are equally long, so the padding is written once.
    const size_t bytes = marker.size() + digest.size() + piece;
    const uint64_t bits = __builtin_bswap64(8 * bytes);
    std::vector<char> message((bytes + sizeof bits) / kBlockBytes * kBlockBytes + kBlockBytes);
    std::memcpy(message.data(), marker.data(), marker.size());
    message[bytes] = '\x80';
    std::memcpy(message.data() + message.size() - sizeof bits, &bits, sizeof bits);

    // The next piece is read while this one is hashed. A message has more blocks than its piece, so that ends in time.
    std::vector<char> next = message;
    read(message.data() + bytes - piece, piece);
    for (size_t i = 0; i < count; ++i) {
        std::memcpy(message.data() + marker.size(), digest.data(), digest.size());
        size_t unread = i + 1 < count ? piece : 0;
        digests[i] = digest = hash_blocks(message, [&] {
            const size_t part = std::min(unread, kBlockBytes);
            if (part) read(next.data() + bytes - unread, part);
            unread -= part;
        });
        message.swap(next);
    }
    return digests;
}

#else

bool has_sha256() { return false; }

std::vector<Digest> sha256_chain(const std::string&, Digest, size_t, size_t, const ReadData&) {
    throw std::invalid_argument("no SHA instructions");
}

#endif

}  // namespace kvplug
