#include "torch/linked/provider_call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "core/check.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {

ProviderCall& ProviderCall::Set(std::string_view name, c10::IValue value, bool is_neutral) {
  is_neutral = is_neutral || value.isNone();
  arguments_.push_back({name, std::move(value), is_neutral});
  return *this;
}

ProviderCall& ProviderCall::Read(std::string_view name, const std::optional<Tensor>& tensor) {
  if (!tensor) return Set(name, {});
  return Set(name, Borrow(*tensor).contiguous(), tensor->numel() == 0);
}

ProviderCall& ProviderCall::Write(std::string_view name, const std::optional<Tensor>& tensor) {
  Read(name, tensor);
  if (tensor) written_.emplace_back(arguments_.back().value.toTensor(), *tensor);
  return *this;
}

torch::jit::Stack ProviderCall::Run() const {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name_, "");
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  for (const NamedValue& argument : arguments_) {
    if (!argument.is_neutral &&
        std::ranges::count(parameters, argument.name, &c10::Argument::name) == 0) {
      Fail(Error::Kind::kUnsupported, "the loaded version of ", name_, " does not take ",
           argument.name);
    }
  }
  torch::jit::Stack stack;
  stack.reserve(parameters.size());
  for (const c10::Argument& parameter : parameters) {
    const auto given = std::ranges::find(arguments_, parameter.name(), &NamedValue::name);
    if (given != arguments_.end()) {
      stack.push_back(given->value);
    } else if (parameter.default_value() || parameter.type()->kind() == c10::OptionalType::Kind) {
      stack.push_back(parameter.default_value().value_or(c10::IValue()));
    } else {
      Fail(Error::Kind::kUnsupported, "the loaded version of ", name_, " needs ", parameter.name(),
           ", which this operator does not have");
    }
  }
  op.callBoxed(stack);
  for (const auto& [tensor, target] : written_) Store(tensor, target);
  return stack;
}

}  // namespace infini::ops::torch_backend
