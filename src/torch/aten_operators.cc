// Slot 8: the generated table, added to the dispatch table.

#include <mutex>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "torch/binding.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

constexpr AtenRow kAtenTable[] = {
#include "aten_table.inc"
};

// Without this, ATen's batch norms read through a null pointer.
void RequireStatistics(const Arguments& arguments) {
  if (!arguments.Has("training") || static_cast<bool>(arguments["training"])) return;
  for (const std::string_view name : {"running_mean", "running_var"}) {
    Require(!arguments[name].value().is_none(), name, " must be given when training is False");
  }
}

class AtenOverload final : public Overload {
 public:
  explicit AtenOverload(const AtenRow& row)
      : row_(row),
        is_batch_norm_(std::string_view(row.name).find("batch_norm") != std::string_view::npos) {}

  void Call(const Context& context, const Arguments& arguments) const override {
    std::call_once(bound_, [&] { binding_.emplace(row_, arguments.schema()); });
    if (is_batch_norm_) RequireStatistics(arguments);
    if (context.check_only) return binding_->Check(arguments);
    binding_->Run(arguments);
  }

 private:
  const AtenRow& row_;
  bool is_batch_norm_;
  mutable std::once_flag bound_;
  mutable std::optional<Binding> binding_;
};

[[maybe_unused]] const bool kAtenTableAdded = [] {
  for (const AtenRow& row : kAtenTable) AddOverload(row.schema, kAtenSlot, new AtenOverload(row));
  return true;
}();

}  // namespace
}  // namespace infini::ops::torch_backend
