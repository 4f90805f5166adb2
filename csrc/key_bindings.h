// The Python functions that pack and hash a prompt's tokens.
#pragma once

#include <nanobind/nanobind.h>

namespace kvplug {

void bind_keys(nanobind::module_& module);

}  // namespace kvplug
