#pragma once

// What DLPack does not say about a PyTorch tensor, asked of PyTorch.

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

namespace infini::ops::python {

// Refuses a tensor that is lazily negated or conjugated: its memory does not hold its values.
void RequireNoLazyFlags(nanobind::handle tensor, bool is_complex);

// A tensor without memory (a fake one, a DTensor, one whose storage was freed) gives its offset
// from a null pointer as its address.
bool LacksMemory(nanobind::handle tensor, const DLTensor& exchanged);

}  // namespace infini::ops::python
