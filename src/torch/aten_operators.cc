// Slot 8: the generated table, added to the dispatch table.

#include <mutex>
#include <optional>

#include "torch/binding.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

constexpr AtenRow kAtenTable[] = {
#include "aten_table.inc"
};

class AtenOverload final : public Overload {
 public:
  explicit AtenOverload(const AtenRow& row) : row_(row) {}

  void Call(const Context& context, const Arguments& arguments) const override {
    std::call_once(bound_, [&] { binding_.emplace(row_, arguments.schema()); });
    if (context.check_only) return binding_->Check(arguments);
    binding_->Run(arguments);
  }

 private:
  const AtenRow& row_;
  mutable std::once_flag bound_;
  mutable std::optional<Binding> binding_;
};

[[maybe_unused]] const bool kAtenTableAdded = [] {
  for (const AtenRow& row : kAtenTable) AddOverload(row.schema, kAtenSlot, new AtenOverload(row));
  return true;
}();

}  // namespace
}  // namespace infini::ops::torch_backend
