#include "core/operands.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/data_types.h"
#include "core/overlap.h"
#include "core/schema.h"

namespace infini::ops {
namespace {

struct Operand {
  bool IsWritten() const { return is_mutable && extent.begin != extent.end; }

  const Parameter* parameter;
  const Tensor* tensor;
  Extent extent;
  bool is_mutable;  // In this call.
};

bool StaysOnHost(const Parameter& parameter, const Tensor& tensor) {
  return parameter.may_be_on_host && tensor.device() == Device();
}

bool IsMutableIn(const Arguments& arguments, const Parameter& parameter) {
  return parameter.is_mutable &&
         (parameter.written_only_with < 0 || !arguments.at(parameter.written_only_with).is_none());
}

Operand CheckAlone(const Parameter& parameter, const Tensor& tensor, bool is_mutable,
                   Device device) {
  const std::string_view& name = parameter.name;
  const Device own_device = tensor.device();
  Require(own_device == device || StaysOnHost(parameter, tensor), name, " must be on ", device,
          " with the other tensors, got ", own_device);
  const std::optional<Extent> extent = ExtentOf(tensor);
  Require(extent.has_value(), name, " is too large to address, with shape ", tensor.shape(),
          " and strides ", tensor.strides());
  if (extent->begin == extent->end) return {&parameter, &tensor, *extent, is_mutable};

  Require(tensor.data() != nullptr, name, " has shape ", tensor.shape(), " but a null pointer");
  const std::size_t alignment = tensor.element_size() / (IsComplex(tensor.dtype()) ? 2 : 1);
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  Require((address & (alignment - 1)) == 0, name, " must start at a multiple of ", alignment,
          " bytes, got address ", address);
  if (is_mutable) {
    Require(!tensor.address().read_only, name, " must be writable, got read-only ", tensor);
    Require(!OverlapsItself(tensor), name, " must not overlap itself, got shape ", tensor.shape(),
            " with strides ", tensor.strides());
  }
  return {&parameter, &tensor, *extent, is_mutable};
}

void CheckApart(const Operand& output, const Operand& other) {
  if (!output.extent.Intersects(other.extent)) return;
  const bool may_alias =
      !other.is_mutable && (output.parameter->alias_sets & other.parameter->alias_sets) != 0;
  if (may_alias && SameView(*output.tensor, *other.tensor)) return;
  Require(!Overlap(*output.tensor, *other.tensor), output.parameter->name, " ",
          output.tensor->shape(), " must not overlap ", other.parameter->name, " ",
          other.tensor->shape(), may_alias ? ", unless they are exactly the same view" : "");
}

struct Place {
  Extent extent;
  const Operand* output;
};

void SortByBegin(std::vector<Place>& places) {
  std::sort(places.begin(), places.end(),
            [](auto& a, auto& b) { return a.extent.begin < b.extent.begin; });
}

// The extents of interleaved outputs, such as the columns of a matrix, all intersect. Modulo one of
// their strides they lie side by side.
std::vector<Place> Untangled(std::vector<Place> sorted) {
  if (sorted.size() < 2 || !sorted[0].extent.Intersects(sorted[1].extent)) return sorted;
  const Tensor& lowest = *sorted[0].output->tensor;
  std::set<std::int64_t> periods;
  for (std::size_t dim = 0; dim < lowest.ndim(); ++dim) periods.insert(StepInBytes(lowest, dim));
  periods.erase(0);
  for (const std::int64_t period : periods) {
    std::vector<Place> folded;
    for (const Place& place : sorted) {
      const auto extent = FoldedExtentOf(*place.output->tensor, sorted[0].extent.begin, period);
      if (!extent) break;
      folded.push_back({*extent, place.output});
    }
    if (folded.size() < sorted.size()) continue;
    SortByBegin(folded);
    return folded;
  }
  return sorted;
}

// For long lists, where trying every pair of outputs would take longer than the call. In the order
// of their places, an output can meet only those that begin before it ends.
[[gnu::noinline]] bool CheckManyApart(Operand* first, Operand* last) {
  Operand* const inputs = std::partition(first, last, std::mem_fn(&Operand::IsWritten));
  std::vector<Place> places;
  for (const Operand* output = first; output != inputs; ++output) {
    for (const Operand* input = inputs; input != last; ++input) CheckApart(*output, *input);
    places.push_back({output->extent, output});
  }
  SortByBegin(places);
  places = Untangled(std::move(places));
  for (auto place = places.begin(); place != places.end(); ++place) {
    for (auto next = place + 1; next != places.end() && next->extent.begin < place->extent.end;
         ++next) {
      CheckApart(*place->output, *next->output);
    }
  }
  return !places.empty();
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
    operands[count++] = CheckAlone(parameter, tensor, IsMutableIn(arguments, parameter), device);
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

void CheckWorkspace(const Tensor& workspace, const Arguments& arguments, Device device) {
  Parameter parameter;
  parameter.name = "workspace";
  const Operand scratch = CheckAlone(parameter, workspace, /*is_mutable=*/true, device);
  Require(workspace.IsContiguous(), "workspace must be contiguous, got shape ", workspace.shape(),
          " with strides ", workspace.strides());
  AllTensors(arguments, [&](const Parameter& other, const Tensor& tensor) {
    const Operand operand = CheckAlone(other, tensor, IsMutableIn(arguments, other), device);
    if (scratch.IsWritten()) CheckApart(scratch, operand);
    return true;
  });
}

}  // namespace infini::ops
