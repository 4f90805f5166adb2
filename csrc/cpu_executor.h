#pragma once

#include "plan.h"
#include "stream_copy.h"
#include "turns.h"

namespace kvplug {

// Returns when every byte has arrived. The caller's thread is one of `threads`; a small copy uses fewer.
// Copies that share `turns` take the cores in turn.
void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy, Turns* turns);

}  // namespace kvplug
