#pragma once

#include <dlpack/dlpack.h>

#include "infini/ops/tensor.h"

namespace infini::ops::python {

Tensor ViewOf(const DLTensor& tensor, bool read_only);

}  // namespace infini::ops::python
