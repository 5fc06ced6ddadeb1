#pragma once

// Predicts how PyTorch binds a Python call to one overload of `torch.ops.infini`.

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/schema.h"
#include "python/torch_state.h"

namespace infini::ops::python {

struct TorchArgument {
  enum class Kind : std::int8_t {
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kDataType,
    kTensor,
    kEmptyList,
    kInts,
    kFloats,
    kTensors,
    kOther,  // Something that PyTorch would convert or hand to Python code, such as a `SymInt`.
  };

  static TorchArgument Of(const TorchState& torch, nanobind::handle object);

  Kind kind;
  bool requires_grad;
  bool is_mutable;  // Set by `TorchOverload::Bind`.
};

class TorchOverload {
 public:
  // From the best to the worst.
  enum class Fit : std::int8_t { kYes, kUnsure, kNo };

  explicit TorchOverload(std::string_view schema);

  // The last of the `count` arguments have the names in `keywords`, which may be null.
  Fit Bind(TorchArgument* arguments, std::size_t count, nanobind::handle keywords) const;

  // A tuple of the names of the first `count` parameters.
  nanobind::handle Names(std::size_t count) const { return names_[count]; }

 private:
  Schema schema_;
  std::uint64_t required_ = 0;  // One bit for each parameter without a default.
  std::vector<nanobind::object> names_;
};

}  // namespace infini::ops::python
