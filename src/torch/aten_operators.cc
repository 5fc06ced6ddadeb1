// Slot 8: the generated table, added to the dispatch table.

#include <ATen/core/Reduction.h>

#include <mutex>
#include <optional>
#include <string_view>

#include "core/schema.h"
#include "torch/aten_guards.h"
#include "torch/binding.h"
#include "torch/reduced_loss.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

constexpr AtenRow kAtenTable[] = {
#include "aten_table.inc"
};

bool IsLoss(std::string_view name) {
  return name.find("backward") == std::string_view::npos &&
         (name.find("_loss") != std::string_view::npos || name.ends_with("cross_entropy"));
}

class AtenOverload final : public Overload {
 public:
  explicit AtenOverload(const AtenRow& row)
      : row_(row), guard_(GuardOf(row.name)), is_loss_(IsLoss(row.name)) {}

  void Call(const Context& context, const Arguments& arguments) const override {
    std::call_once(bound_, [&] { binding_.emplace(row_, arguments.schema()); });
    if (guard_ != nullptr) guard_(context, arguments);
    if (context.check_only) return binding_->Check(arguments);
    if (!IsReducedLoss(arguments)) return binding_->Run(arguments);

    const std::size_t first_output = arguments.size() - arguments.schema().output_count;
    const Tensor place = PlaceOfReducedLoss(arguments, arguments.at(first_output).tensor());
    const Value out(place);
    Arguments narrowed = arguments;
    narrowed.Replace(first_output, out);
    binding_->Run(narrowed);
  }

 private:
  bool IsReducedLoss(const Arguments& arguments) const {
    if (!is_loss_ || !arguments.Has("reduction")) return false;
    const std::int64_t reduction = arguments["reduction"];
    return reduction != at::Reduction::None;
  }

  const AtenRow& row_;
  Guard guard_;
  bool is_loss_;
  mutable std::once_flag bound_;
  mutable std::optional<Binding> binding_;
};

[[maybe_unused]] const bool kAtenTableAdded = [] {
  for (const AtenRow& row : kAtenTable) AddOverload(row.schema, kAtenSlot, new AtenOverload(row));
  return true;
}();

}  // namespace
}  // namespace infini::ops::torch_backend
