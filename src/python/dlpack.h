#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "infini/ops/tensor.h"

namespace infini::ops::python {

Tensor ViewOf(const DLTensor& tensor, bool read_only);

// The tensor in a capsule from `__dlpack__`. The capsule keeps owning it.
Tensor ViewOfCapsule(nanobind::handle capsule, bool read_only);

// The type's C exchange API, if it has one in a version that we read.
const DLPackExchangeAPI* ExchangeApiOf(nanobind::handle type);

}  // namespace infini::ops::python
