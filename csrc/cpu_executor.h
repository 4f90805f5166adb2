#pragma once

#include "layer_progress.h"
#include "plan.h"
#include "stream_copy.h"
#include "slice_scheduler.h"

namespace kvplug {

// Returns when every byte has arrived. The caller's thread is one of `threads`; a small copy uses fewer.
// Copies that share `scheduler` take the cores in turn. `progress` is for a plan that is ordered by layer.
void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy, SliceScheduler* scheduler,
                LayerProgress* progress = nullptr);

}  // namespace kvplug
