#include "python/torch_tensor.h"

#include <cstdint>
#include <optional>

#include "core/check.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

// No storage is this large, and most memory lies higher, which spares most tensors a question.
constexpr std::uintptr_t kLargestOffsetBytes = std::uintptr_t{1} << 44;

struct TorchFunctions {
  nb::object is_neg;
  nb::object is_conj;
  nb::object storage_offset;
  nb::object has_torch_function;
  nb::object get_tensor_metadata;
};

// Not a static's initializer, whose lock could deadlock with the GIL. Never freed.
const TorchFunctions& Torch() {
  static const TorchFunctions* functions = nullptr;
  if (functions == nullptr) {
    const nb::object torch = nb::module_::import_("torch._C");
    const nb::object tensor = torch.attr("TensorBase");
    functions = new TorchFunctions{.is_neg = tensor.attr("is_neg"),
                                   .is_conj = tensor.attr("is_conj"),
                                   .storage_offset = tensor.attr("storage_offset"),
                                   .has_torch_function = torch.attr("_has_torch_function_unary"),
                                   .get_tensor_metadata = torch.attr("_get_tensor_metadata")};
  }
  return *functions;
}

nb::object Ask(nb::handle function, nb::handle tensor) {
  PyObject* const argument = tensor.ptr();
  nb::object answer = nb::steal(PyObject_Vectorcall(function.ptr(), &argument, 1, nullptr));
  if (!answer.is_valid()) throw nb::python_error();
  return answer;
}

bool Holds(nb::handle function, nb::handle tensor) { return Ask(function, tensor).is(Py_True); }

bool InDaemonThread() {
  thread_local std::optional<bool> is_daemon;
  if (!is_daemon) {
    const nb::object thread = nb::module_::import_("threading").attr("current_thread")();
    is_daemon = nb::cast<bool>(thread.attr("daemon"));
  }
  return *is_daemon;
}

struct LazyFlags {
  bool is_negated;
  bool is_conjugated;
};

// `is_neg` takes half the time of the metadata. But it releases the GIL, which aborts the process
// if a daemon thread does it during the exit, and it takes microseconds under a mode such as
// `torch.set_default_device`.
LazyFlags FlagsOf(nb::handle tensor, bool is_complex) {
  const TorchFunctions& torch = Torch();
  if (InDaemonThread() || Holds(torch.has_torch_function, tensor)) {
    const auto set = nb::cast<nb::dict>(Ask(torch.get_tensor_metadata, tensor));
    if (set.size() == 0) return {};
    return {set.contains("neg"), is_complex && set.contains("conj")};
  }
  return {Holds(torch.is_neg, tensor), is_complex && Holds(torch.is_conj, tensor)};
}

}  // namespace

void RequireNoLazyFlags(nb::handle tensor, bool is_complex) {
  const LazyFlags flags = FlagsOf(tensor, is_complex);
  Require(!flags.is_negated, "it is lazily negated; pass its `resolve_neg()`");
  Require(!flags.is_conjugated, "it is lazily conjugated; pass its `resolve_conj()`");
}

bool LacksMemory(nb::handle tensor, const DLTensor& exchanged) {
  const auto address = reinterpret_cast<std::uintptr_t>(exchanged.data);
  if (address == 0 || address >= kLargestOffsetBytes) return address == 0;
  const auto offset = nb::cast<std::uintptr_t>(Ask(Torch().storage_offset, tensor));
  return address == offset * (exchanged.dtype.bits / 8);
}

}  // namespace infini::ops::python
