#include "float_filter.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

// No vector is passed to a function that is not inlined, so the calling convention for vectors does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"
#define INLINE inline __attribute__((always_inline))

namespace kvplug {
namespace {

// The compiler's own vectors, and no shuffles: one body serves AVX2, SSE2 and NEON.
using Bytes = uint8_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Longs = uint64_t __attribute__((vector_size(32)));

constexpr uint64_t kRow = sizeof(Bytes), kPlanes = 8, kGroupValues = kPlanes * kRow, kGroupReferences = kPlanes / 2;

INLINE Bytes load(const uint8_t* at) {
    Bytes row;
    memcpy(&row, at, kRow);
    return row;
}

INLINE void store(uint8_t* at, const Bytes& row) { memcpy(at, &row, kRow); }

// Leaves the low halves of both rows' lanes in `low`, and the high halves in `high`. It is its own inverse.
template <class Lanes>
INLINE void trade_halves(Bytes& low, Bytes& high) {
    constexpr int kHalf = 4 * sizeof(Lanes{}[0]);
    const Lanes a = (Lanes)low, b = (Lanes)high;
    low = (Bytes)(a << kHalf >> kHalf | b << kHalf);
    high = (Bytes)(a >> kHalf | b >> kHalf << kHalf);
}

// Moves the sign to the lowest bit, which leaves the exponent at the top. With kBack, it undoes that.
template <class Lanes, bool kBack>
INLINE void rotate(Bytes& row) {
    constexpr int kBits = 8 * sizeof(Lanes{}[0]), kLeft = kBack ? kBits - 1 : 1;
    row = (Bytes)((Lanes)row << kLeft | (Lanes)row >> (kBits - kLeft));
}

// Splits 32 values, in kWidth rows, so that the last row has their top bytes. With kBack, it undoes that.
template <unsigned kWidth, bool kBack>
INLINE void split(Bytes* rows) {
    if constexpr (kWidth == 1) {
        rotate<Bytes, kBack>(rows[0]);
    } else if constexpr (kWidth == 2) {
        if (kBack) trade_halves<Halves>(rows[0], rows[1]);
        rotate<Halves, kBack>(rows[0]);
        rotate<Halves, kBack>(rows[1]);
        if (!kBack) trade_halves<Halves>(rows[0], rows[1]);
    } else {
        if (kBack) split<2, kBack>(rows + 2);
        trade_halves<Words>(rows[0], rows[2]);
        trade_halves<Words>(rows[1], rows[3]);
        if (!kBack) split<2, kBack>(rows + 2);
    }
}

INLINE Bytes larger(const Bytes& a, const Bytes& b) { return a > b ? a : b; }

INLINE uint8_t largest(const Bytes& a, const Bytes& b) {
    Bytes top = larger(a, b);
    top = larger(top, (Bytes)((Longs)top >> 32));
    top = larger(top, (Bytes)((Longs)top >> 16));
    top = larger(top, (Bytes)((Longs)top >> 8));
    return std::max(std::max(top[0], top[8]), std::max(top[16], top[24]));
}

template <int kDistance, uint8_t kMask>
INLINE void trade_bits(Bytes* rows) {
#pragma GCC unroll 8
    for (unsigned row = 0; row < kPlanes; ++row) {
        if (row & kDistance) continue;
        const Bytes differing = ((Bytes)((Longs)rows[row] >> kDistance) ^ rows[row + kDistance]) & kMask;
        rows[row + kDistance] ^= differing;
        rows[row] ^= (Bytes)((Longs)differing << kDistance);
    }
}

// In every column, bit p of row r trades places with bit r of row p.
INLINE void transpose(Bytes* rows) {
    trade_bits<4, 0x0F>(rows);
    trade_bits<2, 0x33>(rows);
    trade_bits<1, 0x55>(rows);
}

template <unsigned kWidth>
INLINE void filter_groups(const uint8_t* values, uint64_t groups, uint8_t* rest, uint8_t* planes) {
    uint8_t* references = planes + groups * kGroupValues;
    for (uint64_t group = 0; group < groups; ++group) {
        Bytes tops[kPlanes];
#pragma GCC unroll 8
        for (Bytes& top : tops) {
            Bytes rows[kWidth];
            for (unsigned row = 0; row < kWidth; ++row, values += kRow) rows[row] = load(values);
            split<kWidth, false>(rows);
            for (unsigned row = 1; row < kWidth; ++row, rest += kRow) store(rest, rows[row - 1]);
            top = rows[kWidth - 1];
        }
#pragma GCC unroll 4
        for (unsigned row = 0; row < kPlanes; row += 2) {
            const uint8_t reference = *references++ = largest(tops[row], tops[row + 1]);
            tops[row] = reference - tops[row];
            tops[row + 1] = reference - tops[row + 1];
        }
        transpose(tops);
#pragma GCC unroll 8
        for (unsigned plane = 0; plane < kPlanes; ++plane) store(planes + (plane * groups + group) * kRow, tops[plane]);
    }
}

template <unsigned kWidth>
INLINE void unfilter_groups(const uint8_t* rest, const uint8_t* planes, uint64_t groups, uint8_t* values) {
    const uint8_t* references = planes + groups * kGroupValues;
    for (uint64_t group = 0; group < groups; ++group, references += kGroupReferences) {
        Bytes distances[kPlanes];
#pragma GCC unroll 8
        for (unsigned plane = 0; plane < kPlanes; ++plane) distances[plane] = load(planes + (plane * groups + group) * kRow);
        transpose(distances);
#pragma GCC unroll 8
        for (unsigned top = 0; top < kPlanes; ++top) {
            Bytes rows[kWidth];
            for (unsigned row = 1; row < kWidth; ++row, rest += kRow) rows[row - 1] = load(rest);
            rows[kWidth - 1] = references[top / 2] - distances[top];
            split<kWidth, true>(rows);
            for (unsigned row = 0; row < kWidth; ++row, values += kRow) store(values, rows[row]);
        }
    }
}

uint64_t group_count(uint64_t length, unsigned width) {
    if (width != 1 && width != 2 && width != 4) throw std::invalid_argument("a float has 1, 2 or 4 bytes");
    return length / (kGroupValues * width);
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

FOR_EACH_PROCESSOR void filter_any(const uint8_t* values, uint64_t groups, unsigned width, uint8_t* rest, uint8_t* planes) {
    if (width == 1) filter_groups<1>(values, groups, rest, planes);
    if (width == 2) filter_groups<2>(values, groups, rest, planes);
    if (width == 4) filter_groups<4>(values, groups, rest, planes);
}

FOR_EACH_PROCESSOR void unfilter_any(const uint8_t* rest, const uint8_t* planes, uint64_t groups, unsigned width, uint8_t* values) {
    if (width == 1) unfilter_groups<1>(rest, planes, groups, values);
    if (width == 2) unfilter_groups<2>(rest, planes, groups, values);
    if (width == 4) unfilter_groups<4>(rest, planes, groups, values);
}

}  // namespace

uint64_t exponent_bytes(uint64_t length, unsigned width) {
    return group_count(length, width) * (kGroupValues + kGroupReferences);
}

uint64_t filtered_bytes(uint64_t length, unsigned width) { return length + group_count(length, width) * kGroupReferences; }

void filter_floats(const uint8_t* values, uint64_t length, unsigned width, uint8_t* filtered) {
    const uint64_t groups = group_count(length, width), grouped = groups * kGroupValues * width;
    uint8_t* planes = filtered + length - groups * kGroupValues;
    filter_any(values, groups, width, filtered, planes);
    std::copy(values + grouped, values + length, planes - (length - grouped));
}

void unfilter_floats(FilteredPart rest, FilteredPart exponents, unsigned width, uint8_t* values, uint64_t length) {
    const uint64_t groups = group_count(length, width), grouped = groups * kGroupValues * width;
    if (rest.length != length - groups * kGroupValues || exponents.length != exponent_bytes(length, width)) {
        throw std::invalid_argument("a filtered part has the wrong length");
    }
    unfilter_any(rest.data, exponents.data, groups, width, values);
    std::copy_n(rest.data + grouped - groups * kGroupValues, length - grouped, values + grouped);
}

}  // namespace kvplug
