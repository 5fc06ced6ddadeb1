#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/arguments.h"
#include "torch/boxing.h"

namespace infini::ops::torch_backend {

// How an ATen schema delivers its results.
enum class Form : std::int8_t {
  kOut,       // In its `out` arguments, all of which it sizes before it writes to any.
  kStaged,    // In its `out` arguments, with no such promise.
  kReturned,  // As new tensors.
  kInPlace,   // In `self`.
  kOnCopy,    // In `self`, which our signature wants left alone and the result in `out`.
};

// A row of the generated table.
struct AtenRow {
  const char* schema;  // Ours.
  const char* name;
  const char* overload;
  Form form;
  bool is_pointwise;  // So it takes an output with any strides, or one that is an input.
};

// Calls one ATen schema with the arguments of one of our signatures, paired by name.
//
// ATen writes straight into the caller's memory where that is safe. Otherwise the call is staged:
// ATen gets tensors of its own, which are copied out once they all have the right shapes.
class Binding {
 public:
  Binding(const AtenRow& row, const Schema& schema);

  void Run(const Arguments& arguments) const;

  // ATen cannot check a call without running it, so this knows only the pointwise shapes.
  void Check(const Arguments& arguments) const;

 private:
  // An output, or an input that is changed, and the tensor that ATen got for it.
  struct Written {
    std::string_view name;
    const Tensor* target;
    at::Tensor tensor;
  };
  using WrittenList = c10::SmallVector<Written, 4>;

  // `allocate` gives the tensor that ATen is to write in place of one of ours.
  WrittenList Call(const Arguments& arguments, TensorMaker allocate) const;
  bool NeedsContiguous(const Parameter& parameter, const Tensor& input) const;
  bool MayRaiseAfterWriting(const Arguments& arguments) const;
  bool CanWriteDirectly(const Arguments& arguments) const;
  bool TryDirectly(const Arguments& arguments) const;
  void RunStaged(const Arguments& arguments) const;

  const AtenRow& row_;
  c10::OperatorHandle op_;
  bool is_addition_;
  bool trusts_layouts_;       // Its kernel may ignore or refuse its inputs' strides.
  std::vector<int> sources_;  // For each ATen argument our parameter, or -1 if it is hidden.
  // Set once ATen has needed to reshape an output of the right shape, which costs an exception.
  mutable std::atomic<bool> uses_scratch_ = false;
};

}  // namespace infini::ops::torch_backend
