#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "infini/ops/error.h"

namespace infini::ops::python {

// A built-in function that calls the operator `name`, or only checks its arguments. It warns with
// `deprecation` unless that is empty.
nanobind::object MakeFunction(const std::string& name, const std::string& doc,
                              const std::string& deprecation, bool check_only);

// For tests: this thread's calls use that workspace, as C++ callers can. A null address ends it.
void LendWorkspace(std::uintptr_t address, std::size_t bytes);

// Sets the exception from `infini.ops.errors` that matches the error's kind.
void RaiseInPython(const Error& error);

}  // namespace infini::ops::python
