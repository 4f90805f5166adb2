#pragma once

#include "plan.h"
#include "stream_copy.h"

namespace kvplug {

// Returns when every byte has arrived. The caller's thread is one of `threads`; a small copy uses fewer.
void run_on_cpu(const Plan& plan, unsigned threads, CopyFunction copy);

}  // namespace kvplug
