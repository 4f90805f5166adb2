// A lossless rearrangement of floats that lets a byte-oriented compressor shrink them. docs/format.md specifies it.
#pragma once

#include <cstdint>

namespace kvplug {

// How many of the filtered bytes, at their end, come from the exponents. Throws unless `width` is 1, 2 or 4.
uint64_t exponent_bytes(uint64_t length, unsigned width);

// The size after filtering. It exceeds `length` by the references, which are the largest exponents of each group.
uint64_t filtered_bytes(uint64_t length, unsigned width);

// `filtered` must have room for filtered_bytes(length, width).
void filter_floats(const uint8_t* values, uint64_t length, unsigned width, uint8_t* filtered);

struct FilteredPart {
    const uint8_t* data;
    uint64_t length;
};

// Reverses filter_floats. Throws unless the parts have the right lengths. Their content affects no address.
void unfilter_floats(FilteredPart rest, FilteredPart exponents, unsigned width, uint8_t* values, uint64_t length);

}  // namespace kvplug
