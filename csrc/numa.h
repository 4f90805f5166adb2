// Which NUMA nodes memory comes from. These are system calls, so that nobody needs libnuma.
#pragma once

#include <vector>

#include "chunk_memory.h"

namespace kvplug {

// For shared memory that has no pages yet. Each holds for all processes, whichever touches a page first.
void bind_to_nodes(const ChunkMemory& memory, const std::vector<unsigned>& nodes);
// Over all the nodes that the process may use.
void interleave_over_nodes(const ChunkMemory& memory);

// Of the calling thread, as numactl sets it. A thread hands its policy on to the threads and processes that it starts.
bool has_memory_policy();
void reset_memory_policy();

}  // namespace kvplug
