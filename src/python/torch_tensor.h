#pragma once

// What DLPack does not say about a PyTorch tensor, asked of PyTorch, and what autograd must
// be told of it.

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

namespace infini::ops::python {

class TorchTensor {
 public:
  explicit TorchTensor(nanobind::handle object);

  // Whether its class is exactly `Tensor` or `Parameter`.
  static bool IsOrdinary(nanobind::handle object);

  // Refuses a tensor that is lazily negated or conjugated: its memory does not hold its values.
  void RequireNoLazyFlags(bool is_complex) const;

  // A tensor without memory (a fake one, a DTensor, one whose storage was freed) gives its offset
  // from a null pointer as its address.
  bool LacksMemory(const DLTensor& exchanged) const;

  // Whether the questions below can be asked. Not if its class has a `__torch_function__`, or
  // if libtorch does not export the answers.
  bool IsOpen() const { return impl_ != nullptr; }

  bool IsMeta() const;
  bool RequiresGrad() const;

  // Tells autograd that it was written. A tensor from inference mode has no version.
  void IncrementVersion() const;

 private:
  nanobind::handle object_;
  void* impl_ = nullptr;  // Its `TensorImpl`, or null if it must be asked through Python.
};

}  // namespace infini::ops::python
