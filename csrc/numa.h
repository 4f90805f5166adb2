// Chooses the NUMA nodes that memory comes from. It makes the system calls itself, so that nobody needs libnuma.
#pragma once

#include <vector>

#include "chunk_memory.h"

namespace kvplug {

// These two set the policy of shared memory that has no pages yet. It applies to every process that maps the memory.
void bind_to_nodes(const ChunkMemory& memory, const std::vector<unsigned>& nodes);
// Interleaves over all the nodes that the process may use.
void interleave_over_nodes(const ChunkMemory& memory);

// These two are about the calling thread's policy, as numactl sets it. New threads and processes inherit that policy.
bool has_memory_policy();
void reset_memory_policy();

}  // namespace kvplug
