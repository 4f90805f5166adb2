#include "numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace kvplug {
namespace {

// The most nodes that Linux can be built for.
constexpr unsigned kMostNodes = 1024;
constexpr unsigned kBitsPerWord = 8 * sizeof(unsigned long);
using NodeMask = std::array<unsigned long, kMostNodes / kBitsPerWord>;

void check(long result, const char* call) {
    if (result != 0) throw std::system_error(errno, std::generic_category(), call);
}

void set_policy(const ChunkMemory& memory, long mode, const NodeMask& nodes) {
    // The kernel reads one bit less than it is told to.
    check(syscall(SYS_mbind, memory.address(), memory.size(), mode, nodes.data(), kMostNodes + 1L, 0L), "mbind");
}

}  // namespace

void bind_to_nodes(const ChunkMemory& memory, const std::vector<unsigned>& nodes) {
    NodeMask mask{};
    for (const unsigned node : nodes) mask.at(node / kBitsPerWord) |= 1UL << node % kBitsPerWord;
    set_policy(memory, MPOL_BIND, mask);
}

void interleave_over_nodes(const ChunkMemory& memory) {
    NodeMask allowed{};
    check(syscall(SYS_get_mempolicy, nullptr, allowed.data(), kMostNodes + 1L, nullptr, long{MPOL_F_MEMS_ALLOWED}),
          "get_mempolicy");
    set_policy(memory, MPOL_INTERLEAVE, allowed);
}

bool has_memory_policy() {
    int mode = MPOL_DEFAULT;
    check(syscall(SYS_get_mempolicy, &mode, nullptr, 0L, nullptr, 0L), "get_mempolicy");
    return mode != MPOL_DEFAULT;
}

void reset_memory_policy() { check(syscall(SYS_set_mempolicy, long{MPOL_DEFAULT}, nullptr, 0L), "set_mempolicy"); }

}  // namespace kvplug
