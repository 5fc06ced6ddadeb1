#include "python/torch_state.h"

#include <dlfcn.h>

#include "python/torch_tensor.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

nb::object FromTorchC(const char* name) { return nb::module_::import_("torch._C").attr(name); }

std::uint64_t BitOfKey(const char* name) {
  const nb::object keys = FromTorchC("DispatchKeySet")(FromTorchC("DispatchKey").attr(name));
  return nb::cast<std::uint64_t>(keys.attr("raw_repr")());
}

}  // namespace

TorchState::TorchState()
    : library_(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)),
      has_function_mode_(reinterpret_cast<Question>(
          dlsym(library_, "_ZN2at4impl27torch_function_mode_enabledEv"))),
      has_profiler_callbacks_(
          reinterpret_cast<Question>(dlsym(library_, "_ZN2at12hasCallbacksEv"))),
      harmless_keys_(BitOfKey("BackendSelect") | BitOfKey("ADInplaceOrView")),
      autograd_key_(BitOfKey("AutogradFunctionality")),
      tensor_(nb::module_::import_("torch").attr("Tensor")),
      dtype_(nb::module_::import_("torch").attr("dtype")),
      forward_mode_globals_(nb::module_::import_("torch.autograd.forward_ad").attr("__dict__")),
      no_torch_dispatch_(FromTorchC("_disabled_torch_dispatch_impl")),
      is_grad_enabled_(FromTorchC("is_grad_enabled")) {}

const TorchState* TorchState::Find() {
  // Not a static's initializer, whose lock could deadlock with the GIL. Never freed.
  static const TorchState* state = nullptr;
  try {
    if (state == nullptr) state = new TorchState;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_AttributeError)) throw;
    return nullptr;
  }
  const bool has_exports = state->has_function_mode_ != nullptr &&
                           state->has_profiler_callbacks_ != nullptr &&
                           state->ChangedKeysOfThread() != nullptr;
  return has_exports ? state : nullptr;
}

// Through Python this question would add a quarter to the cost of a call.
const TorchState::ChangedKeys* TorchState::ChangedKeysOfThread() const {
  // For a thread-local variable, `dlsym` finds the calling thread's.
  static thread_local const void* const kKeys =
      dlsym(library_, "_ZN3c104impl26raw_local_dispatch_key_setE");
  return static_cast<const ChangedKeys*>(kKeys);
}

bool TorchState::IsWatched() const {
  static PyObject* const kLevelName = PyUnicode_InternFromString("_current_level");
  // Each dispatch mode and transform includes a key of its own, so those of later versions count
  // too.
  if ((ChangedKeysOfThread()->included & ~harmless_keys_) != 0) return true;
  PyObject* const level = PyDict_GetItem(forward_mode_globals_.ptr(), kLevelName);
  return level == nullptr || PyLong_AsLong(level) >= 0 || has_function_mode_() ||
         has_profiler_callbacks_();
}

bool TorchState::ReachesAutograd() const {
  return (ChangedKeysOfThread()->excluded & autograd_key_) == 0;
}

bool TorchState::IsTensor(nb::handle object) const {
  if (TorchTensor::IsOrdinary(object)) return true;
  return PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) !=
             0 &&
         object.type().attr("__torch_dispatch__").is(no_torch_dispatch_);
}

}  // namespace infini::ops::python
