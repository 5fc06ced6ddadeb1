#pragma once

// What PyTorch's dispatcher looks at before it runs a kernel, asked without linking to PyTorch.

#include <nanobind/nanobind.h>

#include <cstdint>

namespace infini::ops::python {

class TorchState {
 public:
  // Null if this version of PyTorch lacks something that is asked here.
  static const TorchState* Find();

  // Whether a function or dispatch mode, a tracer, a transform, forward mode or a profiler is on.
  bool IsWatched() const;

  // False in inference mode, and below another operator's autograd kernel.
  bool ReachesAutograd() const;

  bool IsGradEnabled() const { return is_grad_enabled_().is(Py_True); }

  bool IsDataType(nanobind::handle object) const { return object.type().is(dtype_); }

  // Whether it is a tensor whose class has no `__torch_dispatch__`.
  bool IsTensor(nanobind::handle object) const;

 private:
  // `c10::impl::PODLocalDispatchKeySet`: the keys in which a thread differs from a new one.
  struct ChangedKeys {
    std::uint64_t included;
    std::uint64_t excluded;
  };

  using Question = bool (*)();

  TorchState();
  const ChangedKeys* ChangedKeysOfThread() const;

  void* library_;
  Question has_function_mode_;
  Question has_profiler_callbacks_;
  std::uint64_t harmless_keys_;
  std::uint64_t autograd_key_;
  nanobind::object tensor_, dtype_;
  nanobind::object forward_mode_globals_;
  nanobind::object no_torch_dispatch_, is_grad_enabled_;
};

}  // namespace infini::ops::python
