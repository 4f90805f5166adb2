// Feeds the float filter's decoder arbitrary bytes and lengths. test_codecs.py builds it with AddressSanitizer.
//
// usage: fuzz_float_filter SEED ROUNDS
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <vector>

#include "float_filter.h"

using namespace kvplug;

int main(int, char** arguments) {
    std::mt19937_64 random(std::atoi(arguments[1]));
    // Each of exactly its length, so that one byte too many is caught.
    const auto noise = [&](uint64_t length) {
        std::vector<uint8_t> bytes(length);
        for (uint8_t& byte : bytes) byte = random();
        return bytes;
    };
    const auto near = [&](uint64_t length) { return random() % 4 ? length : random() % (length + 300); };
    int decoded = 0, refused = 0;
    for (int round = std::atoi(arguments[2]); round > 0; --round) {
        const unsigned width = 1 << random() % 3, claimed_width = random() % 8 ? width : random() % 256;
        const uint64_t length = random() % 2 ? random() % 4200 : 256 * (random() % 16), top = exponent_bytes(length, width);
        const auto rest = noise(near(filtered_bytes(length, width) - top)), exponents = noise(near(top));
        auto values = noise(length);
        try {
            unfilter_floats({rest.data(), rest.size()}, {exponents.data(), exponents.size()}, claimed_width, values.data(), length);
            ++decoded;
        } catch (const std::invalid_argument&) {
            ++refused;
        }
        auto filtered = noise(filtered_bytes(length, width)), again = noise(length);
        filter_floats(values.data(), length, width, filtered.data());
        const uint64_t cut = filtered.size() - top;
        unfilter_floats({filtered.data(), cut}, {filtered.data() + cut, top}, width, again.data(), length);
        if (again != values) return 1;
    }
    std::printf("%d %d\n", decoded, refused);
}
