#pragma once

#include "plan.h"
#include "stream_copy.h"
#include "slice_scheduler.h"

namespace kvplug {

// Returns when every byte has arrived. The caller's thread is one of `threads`; a small copy uses fewer.
// Copies that share `scheduler` take the cores in turn.
void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy, SliceScheduler* scheduler);

}  // namespace kvplug
