#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "infini/ops/tensor.h"

namespace infini::ops::torch_backend {

// One call of an operator that another package has put in torch's dispatcher.
//
// Arguments go by name, since providers add and drop parameters between versions. One that we do
// not give takes its default, or `None`. One that the provider lacks is an error, unless it is
// neutral: it asks for what that version does anyway.
class ProviderCall {
 public:
  explicit ProviderCall(const char* name) : name_(name) {}

  ProviderCall& Set(std::string_view name, c10::IValue value, bool is_neutral = false);

  // Providers assume contiguous tensors, and seldom check.
  ProviderCall& Read(std::string_view name, const std::optional<Tensor>& tensor);
  ProviderCall& Write(std::string_view name, const std::optional<Tensor>& tensor);

  // Gives what the provider returned.
  torch::jit::Stack Run() const;

 private:
  struct NamedValue {
    std::string_view name;
    c10::IValue value;
    bool is_neutral;
  };

  const char* name_;
  std::vector<NamedValue> arguments_;
  std::vector<std::pair<at::Tensor, Tensor>> written_;
};

}  // namespace infini::ops::torch_backend
