// SHA-256 of many short messages in a row. Through hashlib, each call costs more than hashing a chunk's tokens does.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace kvplug {

using Digest = std::array<char, 32>;

// Whether the CPU has the instructions that `sha256_chain` needs.
bool has_sha256();

// Writes the next `bytes` of the data to `destination`. `bytes` is a multiple of 64, except at the end of a piece.
using ReadData = std::function<void(char* destination, size_t bytes)>;

// Returns a digest for each of `count` pieces of the data. Each hashes `marker`, the previous digest and the piece.
std::vector<Digest> sha256_chain(const std::string& marker, Digest digest, size_t count, size_t piece, const ReadData& read);

}  // namespace kvplug
