// Everything here keeps the GIL, since getting it back would take longer than the work does.
#include "key_bindings.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "sha256_chain.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvplug {
namespace {

// Each token is an object of its own, anywhere in memory, so it is fetched this many tokens before its use.
constexpr size_t kPrefetchTokens = 64;

// Returns a negative number for anything but a plain int. Before Python 3.12, a small int is read without a call.
inline long long token_value(PyObject* token) {
    if (!PyLong_CheckExact(token)) return -1;
#if PY_VERSION_HEX < 0x030C0000
    if (Py_SIZE(token) == 1) return reinterpret_cast<PyLongObject*>(token)->ob_digit[0];
#endif
    int overflowed = 0;
    return PyLong_AsLongLongAndOverflow(token, &overflowed);
}

// Writes the tokens [first, first + count) as unsigned 32-bit integers.
inline void pack(PyObject* tokens, size_t first, size_t count, char* destination) {
    for (size_t i = 0; i < count; ++i) {
        const long long value = token_value(NB_LIST_GET_ITEM(tokens, first + i));
        if (value < 0 || value > UINT32_MAX) throw std::invalid_argument("a token is no int of 32 bits");
        const uint32_t packed = value;
        std::memcpy(destination + i * sizeof packed, &packed, sizeof packed);
    }
}

// Python's array("I", tokens) would take about as long as hashing the result does.
nb::bytes pack_tokens(const nb::list& tokens) {
    auto packed = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, tokens.size() * sizeof(uint32_t)));
    if (!packed) throw nb::python_error();
    pack(tokens.ptr(), 0, tokens.size(), PyBytes_AsString(packed.ptr()));
    return packed;
}

nb::list chain(const nb::bytes& marker, const nb::bytes& previous, size_t length, size_t piece, const ReadData& read) {
    Digest first;
    if (previous.size() != first.size()) throw std::invalid_argument("a digest has 32 bytes");
    if (piece == 0) throw std::invalid_argument("the pieces are empty");
    std::copy(previous.c_str(), previous.c_str() + first.size(), first.begin());
    const std::vector<Digest> digests = sha256_chain({marker.c_str(), marker.size()}, first, length / piece, piece, read);
    nb::list result;
    for (const Digest& digest : digests) result.append(nb::bytes(digest.data(), digest.size()));
    return result;
}

nb::list chain_of_bytes(const nb::bytes& marker, const nb::bytes& previous, const nb::bytes& data, size_t piece) {
    const char* next = data.c_str();
    return chain(marker, previous, data.size(), piece, [&](char* destination, size_t bytes) {
        std::memcpy(destination, next, bytes);
        next += bytes;
    });
}

nb::list chain_of_tokens(const nb::bytes& marker, const nb::bytes& previous, const nb::list& tokens, size_t chunk_tokens) {
    // A chunk that is longer than the list gives no digest, and must not overflow.
    const size_t size = tokens.size(), piece = std::min(chunk_tokens, size + 1) * sizeof(uint32_t);
    size_t next = 0;
    return chain(marker, previous, size * sizeof(uint32_t), piece, [&](char* destination, size_t bytes) {
        const size_t count = bytes / sizeof(uint32_t);
#ifndef Py_LIMITED_API  // where reading an item is a call, prefetching costs more than it saves
        for (size_t i = next + kPrefetchTokens; i < std::min(next + kPrefetchTokens + count, size); ++i) {
            __builtin_prefetch(NB_LIST_GET_ITEM(tokens.ptr(), i));
        }
#endif
        pack(tokens.ptr(), next, count, destination);
        next += count;
    });
}

}  // namespace

void bind_keys(nb::module_& module) {
    module.def("pack_tokens", &pack_tokens, "tokens"_a);
    module.def("has_sha256", &has_sha256);
    module.def("sha256_chain", &chain_of_bytes, "marker"_a, "previous"_a, "data"_a, "piece"_a);
    module.def("sha256_chain_of_tokens", &chain_of_tokens, "marker"_a, "previous"_a, "tokens"_a, "chunk_tokens"_a);
}

}  // namespace kvplug
