#pragma once

// How Python objects hand over DLPack tensors.

#include <nanobind/nanobind.h>

#include "python/dlpack_view.h"

namespace infini::ops::python {

// The tensor in a capsule from `__dlpack__`. The capsule keeps owning it.
Tensor ViewOfCapsule(nanobind::handle capsule, bool read_only);

// The type's C exchange API, if it has one in a version that we read.
const DLPackExchangeAPI* ExchangeApiOf(nanobind::handle type);

}  // namespace infini::ops::python
