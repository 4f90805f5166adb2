// Copies whose stores bypass the CPU's caches, which saves reading each destination line first.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvplug {

using CopyFunction = void (*)(char* destination, const char* source, uint64_t length);

// The instruction sets that this CPU can run, the best first. The last is always "memcpy".
std::vector<std::string> instruction_sets();
CopyFunction copy_function(const std::string& instruction_set);

// Streaming stores are weakly ordered: a thread calls this before others may read what it wrote.
void finish_streaming();

}  // namespace kvplug
