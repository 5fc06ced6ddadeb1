#include "core/operands.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "core/check.h"
#include "core/data_types.h"
#include "core/overlap.h"
#include "core/schema.h"

namespace infini::ops {
namespace {

struct Operand {
  bool IsWritten() const { return parameter->is_mutable && extent.begin != extent.end; }

  const Parameter* parameter;
  const Tensor* tensor;
  Extent extent;
};

bool StaysOnHost(const Parameter& parameter, const Tensor& tensor) {
  return parameter.may_be_on_host && tensor.device() == Device();
}

Operand CheckAlone(const Parameter& parameter, const Tensor& tensor, Device device) {
  const std::string_view& name = parameter.name;
  const Device own_device = tensor.device();
  Require(own_device == device || StaysOnHost(parameter, tensor), name, " must be on ", device,
          " with the other tensors, got ", own_device);
  const std::optional<Extent> extent = ExtentOf(tensor);
  Require(extent.has_value(), name, " is too large to address, with shape ", tensor.shape(),
          " and strides ", tensor.strides());
  if (extent->begin == extent->end) return {&parameter, &tensor, *extent};

  Require(tensor.data() != nullptr, name, " has shape ", tensor.shape(), " but a null pointer");
  const std::size_t alignment = tensor.element_size() / (IsComplex(tensor.dtype()) ? 2 : 1);
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  Require((address & (alignment - 1)) == 0, name, " must start at a multiple of ", alignment,
          " bytes, got address ", address);
  if (parameter.is_mutable) {
    Require(!tensor.address().read_only, name, " must be writable, got read-only ", tensor);
    Require(!OverlapsItself(tensor), name, " must not overlap itself, got shape ", tensor.shape(),
            " with strides ", tensor.strides());
  }
  return {&parameter, &tensor, *extent};
}

void CheckApart(const Operand& output, const Operand& other) {
  if (!output.extent.Intersects(other.extent)) return;
  const bool may_alias = !other.parameter->is_mutable &&
                         (output.parameter->alias_sets & other.parameter->alias_sets) != 0;
  if (may_alias && SameView(*output.tensor, *other.tensor)) return;
  Require(!Overlap(*output.tensor, *other.tensor), output.parameter->name, " ",
          output.tensor->shape(), " must not overlap ", other.parameter->name, " ",
          other.tensor->shape(), may_alias ? ", unless they are exactly the same view" : "");
}

// For long lists, where trying every pair of outputs would take longer than the call. In the order
// of their addresses, an output can meet only those that begin before it ends.
[[gnu::noinline]] bool CheckManyApart(Operand* first, Operand* last) {
  Operand* const inputs = std::partition(first, last, std::mem_fn(&Operand::IsWritten));
  std::sort(first, inputs, [](auto& a, auto& b) { return a.extent.begin < b.extent.begin; });
  for (const Operand* output = first; output != inputs; ++output) {
    for (const Operand* next = output + 1;
         next != inputs && next->extent.begin < output->extent.end; ++next) {
      CheckApart(*output, *next);
    }
    for (const Operand* input = inputs; input != last; ++input) CheckApart(*output, *input);
  }
  return first != inputs;
}

}  // namespace

[[gnu::flatten]] Device DeviceOf(const Arguments& arguments) {
  Device device;
  AllTensors(arguments, [&](const Parameter& parameter, const Tensor& tensor) {
    device = tensor.device();
    return StaysOnHost(parameter, tensor);
  });
  return device;
}

[[gnu::flatten]] bool CheckOperands(const Arguments& arguments, Device device) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) count += 1 + arguments.at(i).tensors().size();
  Operand on_stack[kMaxParameters];
  std::vector<Operand> on_heap(count > kMaxParameters ? count : 0);
  Operand* const operands = on_heap.empty() ? on_stack : on_heap.data();

  count = 0;
  AllTensors(arguments, [&](const Parameter& parameter, const Tensor& tensor) {
    operands[count++] = CheckAlone(parameter, tensor, device);
    return true;
  });

  if (count > kMaxParameters) return CheckManyApart(operands, operands + count);
  bool writes = false;
  for (std::size_t i = 0; i < count; ++i) {
    const Operand& output = operands[i];
    if (!output.IsWritten()) continue;
    writes = true;
    for (std::size_t j = 0; j < count; ++j) {
      if (j != i) CheckApart(output, operands[j]);
    }
  }
  return writes;
}

}  // namespace infini::ops
