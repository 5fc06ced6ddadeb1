#include "torch/binding.h"

#include <ATen/ops/empty.h>

#include <string_view>
#include <utility>

#include "core/check.h"
#include "core/data_types.h"
#include "core/operands.h"
#include "core/schema.h"
#include "torch/call.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

// Drops ATen's warning that it resizes an output: the caller gets an error, or never notices.
class NoResizeWarning final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().find(" resized") == std::string::npos) next_->process(warning);
  }

 private:
  c10::WarningHandler* next_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

at::Tensor Share(const Tensor& tensor) { return Borrow(tensor); }

at::Tensor EmptyLike(const Tensor& like) {
  const Dimensions<std::int64_t> sizes(like.shape());
  return at::empty({sizes.data(), sizes.size()},
                   at::TensorOptions(ToAten(like.device())).dtype(ToScalarType(like.dtype())));
}

at::Tensor ShareContiguous(const Tensor& tensor) { return Borrow(tensor).contiguous(); }

bool HasWord(std::string_view name, std::string_view word) {
  return name.find(word) != std::string_view::npos;
}

bool HoldsIndices(const Parameter& parameter, const Tensor& tensor) {
  return !parameter.is_mutable && IsInteger(tensor.dtype()) && parameter.name != "input" &&
         parameter.name != "source";
}

// Torch adds no wide unsigned integers, and the signed ones wrap around to the same bits.
bool HasOneWideUnsignedType(const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const DataType dtype = input.dtype();
  return (dtype == DataType::kUInt16 || dtype == DataType::kUInt32 || dtype == DataType::kUInt64) &&
         AllTensors(arguments, [&](auto&, const Tensor& each) { return each.dtype() == dtype; });
}

void ViewAsSigned(torch::jit::Stack& stack) {
  for (c10::IValue& value : stack) {
    if (!value.isTensor()) continue;
    const std::int64_t bytes = value.toTensor().element_size();
    value = value.toTensor().view(bytes == 2 ? c10::kShort : bytes == 4 ? c10::kInt : c10::kLong);
  }
}

}  // namespace

Binding::Binding(const AtenRow& row, const Schema& schema)
    : row_(row),
      op_(c10::Dispatcher::singleton().findSchemaOrThrow(row.name, row.overload)),
      is_addition_(schema.name == "add"),
      trusts_layouts_(HasWord(row.name, "_backward") || HasWord(row.name, "_convert_indices") ||
                      HasWord(row.name, "take_along_dim")) {
  for (const c10::Argument& argument : op_.schema().arguments()) {
    sources_.push_back(schema.Find(argument.name() == "self" ? "input" : argument.name()));
  }
}

Binding::WrittenList Binding::Call(const Arguments& arguments, TensorMaker allocate) const {
  const std::vector<Parameter>& parameters = arguments.schema().parameters;
  const std::size_t first_output = parameters.size() - arguments.schema().output_count;
  WrittenList written;
  torch::jit::Stack stack;
  stack.reserve(sources_.size());
  for (const int source : sources_) {
    if (source < 0) {
      stack.emplace_back();
      continue;
    }
    const auto i = static_cast<std::size_t>(source);
    const auto write = [&](const Tensor& target) {
      at::Tensor tensor = allocate(target);
      const bool is_read_too = row_.form == Form::kInPlace || i < first_output;
      if (is_read_too && !StillViews(tensor, target)) tensor.copy_(Borrow(target));
      return written.emplace_back(Written{parameters[i].name, &target, std::move(tensor)}).tensor;
    };
    const auto read = [&](const Tensor& input) {
      return NeedsContiguous(parameters[i], input) ? ShareContiguous(input) : Share(input);
    };
    if (row_.form == Form::kOnCopy && stack.empty()) {
      const Tensor& input = arguments.at(i).tensor();
      const Tensor& out = arguments.at(first_output).tensor();
      RequireShape("out", out, input.shape(), "input", input);
      if (!c10::canCast(ToScalarType(input.dtype()), ToScalarType(out.dtype()))) {
        Fail(Error::Kind::kArgumentType, "out must be able to hold a copy of input, which is ",
             input.dtype(), ", got ", out.dtype());
      }
      written.push_back({"out", &out, allocate(out).copy_(Borrow(input))});
      stack.emplace_back(written.back().tensor);
    } else {
      stack.push_back(ToIValue(arguments, i,
                               parameters[i].is_mutable ? TensorMaker(write) : TensorMaker(read)));
    }
  }

  if (is_addition_ && HasOneWideUnsignedType(arguments)) {
    Check(arguments);  // A resized view would go unnoticed.
    ViewAsSigned(stack);
  }

  const NoResizeWarning quiet;
  op_.callBoxed(stack);

  for (std::size_t i = first_output; row_.form == Form::kReturned && i < parameters.size(); ++i) {
    const auto deliver = [&](const Tensor& target, const at::Tensor& result) {
      RequireFits(parameters[i].name, target, result);
      written.push_back({parameters[i].name, &target, result});
    };
    const c10::IValue& returned = stack.at(i - first_output);
    if (!parameters[i].is_list) {
      deliver(arguments.at(i).tensor(), returned.toTensor());
      continue;
    }
    const Span<Value> targets = arguments.at(i).tensors();
    const std::vector<at::Tensor> results = returned.toTensorVector();
    Require(targets.size() == results.size(), parameters[i].name, " must have ", results.size(),
            " tensors, got ", targets.size());
    for (std::size_t j = 0; j < targets.size(); ++j) deliver(targets[j].tensor(), results[j]);
  }
  return written;
}

bool Binding::NeedsContiguous(const Parameter& parameter, const Tensor& input) const {
  return !row_.is_pointwise && (trusts_layouts_ || HoldsIndices(parameter, input));
}

// ATen's kernels find a bad index on the CPU, and some a wrong dtype of `out`, only halfway.
bool Binding::MayRaiseAfterWriting(const Arguments& arguments) const {
  if (row_.is_pointwise || row_.form != Form::kOut) return false;
  std::optional<DataType> input_dtype;
  bool is_first_output = true;
  return !AllTensors(arguments, [&](const Parameter& parameter, const Tensor& tensor) {
    if (!input_dtype) input_dtype = tensor.dtype();
    if (!parameter.is_mutable)
      return tensor.device() != Device() || !HoldsIndices(parameter, tensor);
    return !std::exchange(is_first_output, false) || tensor.dtype() == *input_dtype;
  });
}

bool Binding::CanWriteDirectly(const Arguments& arguments) const {
  if (row_.form != Form::kOut && row_.form != Form::kInPlace) return false;
  if (MayRaiseAfterWriting(arguments)) return false;
  if (uses_scratch_.load(std::memory_order_relaxed)) return false;
  return AllTensors(arguments, [&](const Parameter& parameter, const Tensor& output) {
    if (!parameter.is_mutable) return true;
    if (row_.is_pointwise) return CanShare(output);
    // Many `out` kernels ignore their output's strides.
    return (row_.form == Form::kInPlace ? CanShare(output) : output.IsContiguous()) &&
           AllTensors(arguments, [&](const Parameter& other, const Tensor& input) {
             return other.is_mutable || input.data() != output.data();
           });
  });
}

bool Binding::TryDirectly(const Arguments& arguments) const {
  WrittenList written;
  try {
    written = Call(arguments, Share);
  } catch (const c10::Error&) {
    return false;  // Perhaps only a refused resize. A true error comes again when staged.
  }
  for (const auto& [name, target, tensor] : written) {
    if (StillViews(tensor, *target)) continue;
    // A change of memory format gets past the refusal, and permutes the same memory.
    RequireShape(name, *target, tensor.sizes());
    Store(tensor.clone(), *target);
  }
  return true;
}

void Binding::RunStaged(const Arguments& arguments) const {
  const WrittenList written = Call(arguments, EmptyLike);
  for (const auto& [name, target, tensor] : written) RequireShape(name, *target, tensor.sizes());
  for (const auto& [name, target, tensor] : written) {
    // `set_` leaves a view of borrowed memory, which may be the target's.
    Store(tensor.storage().resizable() ? tensor : tensor.clone(), *target);
  }
}

void Binding::Run(const Arguments& arguments) const {
  if (!CanWriteDirectly(arguments)) return RunStaged(arguments);
  if (TryDirectly(arguments)) return;
  RunStaged(arguments);
  uses_scratch_.store(true, std::memory_order_relaxed);
}

void Binding::Check(const Arguments& arguments) const {
  if (!row_.is_pointwise) return;
  Tensor::Shape shape;
  AllTensors(arguments, [&](const Parameter& parameter, const Tensor& tensor) {
    if (parameter.is_mutable && row_.form != Form::kInPlace) return true;
    const std::optional<Tensor::Shape> both = BroadcastShapes(shape, tensor.shape());
    Require(both.has_value(), parameter.name, " must broadcast with ", shape, ", got ",
            tensor.shape());
    shape = *both;
    return true;
  });
  AllTensors(arguments, [&](const Parameter& parameter, const Tensor& tensor) {
    if (parameter.is_mutable) RequireShape(parameter.name, tensor, shape);
    return true;
  });
}

}  // namespace infini::ops::torch_backend
