#include "python/torch_tensor.h"

#include <dlfcn.h>

#include <cstdint>

#include "core/check.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

// No storage is this large, and most memory lies higher, which spares most tensors a question.
constexpr std::uintptr_t kLargestOffsetBytes = std::uintptr_t{1} << 44;

// An `at::Tensor` is one pointer, which Python shows as `_cdata`.
using AtenTensor = void* const*;

// The start of a `torch.Tensor`, which is trusted only once `_cdata` has agreed with it.
struct TensorObject {
  PyObject head;
  void* impl;
};

// Through Python these questions would add half to the cost of a call, and `is_neg()` releases the
// GIL, which aborts the process if a daemon thread does it during the exit. So where it can, this
// calls the functions that libtorch exports. The Python ones serve where a `__torch_function__`
// would intercept `_cdata`.
struct TorchFunctions {
  nb::object module = nb::module_::import_("torch._C");
  nb::object tensor = nb::module_::import_("torch").attr("Tensor");
  nb::object parameter = nb::module_::import_("torch.nn").attr("Parameter");
  nb::object has_torch_function = module.attr("_has_torch_function_unary");
  nb::object get_tensor_metadata = module.attr("_get_tensor_metadata");
  nb::object storage_offset = module.attr("TensorBase").attr("storage_offset");
  nb::object cdata = module.attr("TensorBase").attr("_cdata");
  descrgetfunc get_property =
      reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(cdata.ptr()), Py_tp_descr_get));

  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  bool has_exports = true;
  bool (*is_neg)(AtenTensor) = Find<bool(AtenTensor)>("_ZN2at6native6is_negERKNS_6TensorE");
  bool (*is_conj)(AtenTensor) = Find<bool(AtenTensor)>("_ZN2at6native7is_conjERKNS_6TensorE");
  int (*get_storage_offset)(AtenTensor, std::int64_t*) =
      Find<int(AtenTensor, std::int64_t*)>("aoti_torch_get_storage_offset");
  int (*get_device_type)(AtenTensor, std::int32_t*) =
      Find<int(AtenTensor, std::int32_t*)>("aoti_torch_get_device_type");
  std::int32_t (*meta_device_type)() = Find<std::int32_t()>("aoti_torch_device_type_meta");
  bool (*requires_grad)(void* impl) = Find<bool(void*)>("_ZNK3c1010TensorImpl13requires_gradEv");
  bool (*is_inference)(AtenTensor) =
      Find<bool(AtenTensor)>("_ZN2at6native12is_inferenceERKNS_6TensorE");
  void (*bump_version)(AtenTensor) =
      Find<void(AtenTensor)>("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");

  template <typename Function>
  Function* Find(const char* symbol) {
    void* const address = dlsym(library, symbol);
    has_exports &= address != nullptr;
    return reinterpret_cast<Function*>(address);
  }
};

// Not a static's initializer, whose lock could deadlock with the GIL. Never freed.
const TorchFunctions& Torch() {
  static const TorchFunctions* functions = nullptr;
  if (functions == nullptr) functions = new TorchFunctions;
  return *functions;
}

nb::object Checked(PyObject* answer) {
  if (answer == nullptr) throw nb::python_error();
  return nb::steal(answer);
}

nb::object Ask(nb::handle function, nb::handle tensor) {
  PyObject* const argument = tensor.ptr();
  return Checked(PyObject_Vectorcall(function.ptr(), &argument, 1, nullptr));
}

}  // namespace

TorchTensor::TorchTensor(nb::handle object) : object_(object) {
  static bool knows_layout = false;
  void* const in_object = reinterpret_cast<const TensorObject*>(object.ptr())->impl;
  if (knows_layout && IsOrdinary(object)) {
    impl_ = in_object;
    return;
  }
  const TorchFunctions& torch = Torch();
  if (!torch.has_exports || Ask(torch.has_torch_function, object).is(Py_True)) return;
  impl_ =
      PyLong_AsVoidPtr(Checked(torch.get_property(torch.cdata.ptr(), object.ptr(), nullptr)).ptr());
  knows_layout = impl_ == in_object;
}

bool TorchTensor::IsOrdinary(nb::handle object) {
  return object.type().is(Torch().tensor) || object.type().is(Torch().parameter);
}

void TorchTensor::RequireNoLazyFlags(bool is_complex) const {
  const TorchFunctions& torch = Torch();
  bool is_negated = false, is_conjugated = false;
  if (impl_ != nullptr) {
    is_negated = torch.is_neg(&impl_);
    is_conjugated = is_complex && torch.is_conj(&impl_);
  } else if (const auto set = nb::cast<nb::dict>(Ask(torch.get_tensor_metadata, object_));
             set.size() != 0) {
    is_negated = set.contains("neg");
    is_conjugated = is_complex && set.contains("conj");
  }
  Require(!is_negated, "it is lazily negated; pass its `resolve_neg()`");
  Require(!is_conjugated, "it is lazily conjugated; pass its `resolve_conj()`");
}

bool TorchTensor::LacksMemory(const DLTensor& exchanged) const {
  const auto address = reinterpret_cast<std::uintptr_t>(exchanged.data);
  if (address == 0 || address >= kLargestOffsetBytes) return address == 0;
  std::int64_t offset = 0;
  if (impl_ == nullptr || Torch().get_storage_offset(&impl_, &offset) != 0) {
    offset = nb::cast<std::int64_t>(Ask(Torch().storage_offset, object_));
  }
  return address == static_cast<std::uintptr_t>(offset) * (exchanged.dtype.bits / 8);
}

bool TorchTensor::IsMeta() const {
  std::int32_t type = 0;
  return Torch().get_device_type(&impl_, &type) != 0 || type == Torch().meta_device_type();
}

bool TorchTensor::RequiresGrad() const { return Torch().requires_grad(impl_); }

void TorchTensor::IncrementVersion() const {
  if (!Torch().is_inference(&impl_)) Torch().bump_version(&impl_);
}

}  // namespace infini::ops::python
