// The checksum of stored chunks: the sum, modulo 2^64, of the XXH64 of each 4 KiB segment, seeded with its number.
//
// Segments are independent, so a GPU can give each a thread; the seed makes their order count.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "fragments.h"

namespace kvplug {

constexpr uint64_t kSegmentBytes = 4096;

namespace xxh64 {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F, kPrime3 = 0x165667B19E3779F9,
                   kPrime4 = 0x85EBCA77C2B2AE63, kPrime5 = 0x27D4EB2F165667C5;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored checksums read words as little-endian");

template <class Word>
KVPLUG_ANYWHERE uint64_t word_at(const char* at) {
    Word word;
    memcpy(&word, at, sizeof word);
    return word;
}

KVPLUG_ANYWHERE uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
KVPLUG_ANYWHERE uint64_t absorb(uint64_t lane, uint64_t word) { return rotate(lane + word * kPrime2, 31) * kPrime1; }

KVPLUG_ANYWHERE void begin(uint64_t (&lanes)[4], uint64_t seed) {
    lanes[0] = seed + kPrime1 + kPrime2, lanes[1] = seed + kPrime2, lanes[2] = seed, lanes[3] = seed - kPrime1;
}

KVPLUG_ANYWHERE uint64_t merge(const uint64_t (&lanes)[4]) {
    uint64_t state = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (const uint64_t lane : lanes) state = (state ^ absorb(0, lane)) * kPrime1 + kPrime4;
    return state;
}

KVPLUG_ANYWHERE uint64_t avalanche(uint64_t state) {
    state = (state ^ state >> 33) * kPrime2;
    state = (state ^ state >> 29) * kPrime3;
    return state ^ state >> 32;
}

// A GPU reads one byte at a time unless it knows that the memory is aligned.
template <bool IsAligned>
KVPLUG_ANYWHERE Word128 pair_at(const char* at) {
    return IsAligned ? *reinterpret_cast<const Word128*>(at) : Word128{word_at<uint64_t>(at), word_at<uint64_t>(at + 8)};
}

template <bool IsAligned>
KVPLUG_ANYWHERE uint64_t hash(const char* data, uint64_t length, uint64_t seed) {
    uint64_t at = 0, state = seed + kPrime5;
    if (length >= 32) {
        uint64_t lanes[4];
        begin(lanes, seed);
        for (; length - at >= 32; at += 32) {
            const Word128 first = pair_at<IsAligned>(data + at), second = pair_at<IsAligned>(data + at + 16);
            const uint64_t words[4] = {first.low, first.high, second.low, second.high};
            for (int i = 0; i < 4; ++i) lanes[i] = absorb(lanes[i], words[i]);
        }
        state = merge(lanes);
    }
    state += length;
    for (; length - at >= 8; at += 8) state = rotate(state ^ absorb(0, word_at<uint64_t>(data + at)), 27) * kPrime1 + kPrime4;
    for (; length - at >= 4; at += 4) state = rotate(state ^ word_at<uint32_t>(data + at) * kPrime1, 23) * kPrime2 + kPrime3;
    for (; at < length; ++at) state = rotate(state ^ word_at<uint8_t>(data + at) * kPrime5, 11) * kPrime1;
    return avalanche(state);
}

}  // namespace xxh64

template <bool IsAligned = false>
KVPLUG_ANYWHERE uint64_t segment_checksum(const char* segment, uint64_t length, uint64_t number) {
    return xxh64::hash<IsAligned>(segment, length, number);
}

// The checksum of all the pieces joined. It does not depend on where they are cut.
uint64_t checksum(const std::vector<std::pair<const char*, uint64_t>>& pieces);

}  // namespace kvplug
