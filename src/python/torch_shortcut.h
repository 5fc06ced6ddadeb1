#pragma once

// A way past PyTorch's dispatcher for `torch.ops.infini`.
//
// The dispatcher with an empty C++ kernel costs more than a direct call, and each overload that it
// tries in vain costs several times that. Most calls need nothing from it: their tensors are plain,
// nothing watches, and no gradient is wanted. A shortcut runs those as the kernels in
// `infini/ops/torch.py` would. Whatever it is not sure of goes to the dispatcher.

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

namespace infini::ops::python {

// A built-in function that stands in for `dispatcher`, PyTorch's function for the operator `name`.
// `overloads` are the schemas that it tries, in its order. While `kernels`, the set of all that
// `torch.library` has registered, holds one of `rivals`, every call goes to the dispatcher.
//
// Returns `dispatcher` itself under a version of PyTorch whose state cannot be read.
nanobind::object MakeTorchShortcut(const std::string& name,
                                   const std::vector<std::string>& overloads,
                                   const nanobind::object& dispatcher, const nanobind::set& kernels,
                                   const nanobind::set& rivals);

}  // namespace infini::ops::python
