#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "infini/ops/error.h"

namespace infini::ops::python {

// A built-in function that calls the operator `name`, or only checks its arguments. It warns with
// `deprecation` unless that is empty.
nanobind::object MakeFunction(const std::string& name, const std::string& doc,
                              const std::string& deprecation, bool check_only);

using FastCall = PyObject* (*)(PyObject* self, PyObject* const* objects, Py_ssize_t positional,
                               PyObject* keyword_names);

// A built-in function whose `self` is a capsule of `data`. What the pointers point to must never be
// freed.
nanobind::object MakeBuiltIn(const char* name, const char* doc, FastCall call, void* data);

// Sets the exception from `infini.ops.errors` that matches the error's kind.
void RaiseInPython(const Error& error);

}  // namespace infini::ops::python
