#include "python/intake.h"

#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <iterator>
#include <utility>

#include "core/check.h"
#include "core/platform.h"
#include "python/torch_tensor.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

// A few entries keyed on Python objects, guarded by the GIL. It keeps its keys alive, so that no
// other object can take their address; the oldest makes way.
template <typename T>
class IdentityCache {
 public:
  template <typename Make>
  T Get(PyObject* key, Make make) {
    for (const auto& [known, value] : entries_) {
      if (known == key) return value;
    }
    const T value = make();
    auto& entry = entries_[next_++ % std::size(entries_)];
    entry.second = value;
    Py_XDECREF(std::exchange(entry.first, Py_NewRef(key)));
    return value;
  }

 private:
  std::pair<PyObject*, T> entries_[16] = {};
  std::size_t next_ = 0;
};

// The start of `PyArrayObject`, which is part of the ABI of NumPy 1 and 2.
struct NumPyArray {
  static constexpr int kWritable = 0x400;

  PyObject head;
  void* data;
  int ndim;
  Py_ssize_t* shape;
  Py_ssize_t* strides_bytes;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

// It imports nothing: a module that is not loaded has no instances.
bool DerivesFrom(PyTypeObject* type, const char* module_name, const char* class_name) {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
  if (!module.is_valid()) return false;
  const nb::object base = nb::getattr(module, class_name, nb::none());
  return base.is_type() && PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(base.ptr())) != 0;
}

Route MakeRoute(PyTypeObject* type) {
  const nb::handle type_object(reinterpret_cast<PyObject*>(type));
  Route route;
  if (DerivesFrom(type, "numpy", "ndarray")) {
    // A masked array's mask would be lost, so it goes the slow way and is refused there.
    route.is_numpy = !nb::hasattr(type_object, "mask");
    return route;
  }
  route.exchange_api = ExchangeApiOf(type_object);
  route.is_torch = DerivesFrom(type, "torch._C", "TensorBase");
  // The exchange API knows neither the current stream nor the layouts of a vendor's own device.
  using enum Device::Type;
  const bool has_own_device =
      FindPlatform(kCambricon) || FindPlatform(kAscend) || FindPlatform(kMoore);
  if (route.is_torch && has_own_device) route.exchange_api = nullptr;
  return route;
}

DataType DataTypeOfNumPy(nb::handle dtype) {
  static IdentityCache<DataType> known;
  return known.Get(dtype.ptr(), [&] {
    Require(nb::cast<bool>(dtype.attr("isnative")), "its byte order must be this machine's");
    const nb::object name = dtype.attr("name");
    return kStringToDataType.at(nb::cast<std::string_view>(name));
  });
}

template <typename T>
Dimensions<T> DimensionsOf(nb::handle sequence) {
  Dimensions<T> dimensions;
  for (const nb::handle number : sequence) dimensions.push_back(nb::cast<T>(number));
  return dimensions;
}

void* PointerOf(nb::handle number) {
  void* pointer = PyLong_AsVoidPtr(number.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return pointer;
}

}  // namespace

Route RouteOf(nb::handle object) {
  static IdentityCache<Route> known;
  return known.Get(object.type().ptr(), [&] { return MakeRoute(Py_TYPE(object.ptr())); });
}

void* StreamSource::Current() const {
  if (exchange_api == nullptr) return stream;
  void* current = nullptr;
  if (exchange_api->current_work_stream(device.device_type, device.device_id, &current) != 0) {
    throw nb::python_error();
  }
  return current;
}

bool StreamSource::Is(void* other) const {
  if (exchange_api == nullptr && stream == nullptr) return false;
  const auto own = reinterpret_cast<std::uintptr_t>(Current());
  const auto given = reinterpret_cast<std::uintptr_t>(other);
  return own == given || (own <= 1 && given <= 1);  // The default stream has both handles.
}

Tensor ViewByExchange(nb::handle object, const Route& route, StreamSource& stream) {
  DLTensor exchanged;
  if (route.exchange_api->dltensor_from_py_object_no_sync(object.ptr(), &exchanged) != 0) {
    throw nb::python_error();
  }
  stream = {route.exchange_api, exchanged.device, nullptr};
  if (!route.is_torch) return ViewOf(exchanged, false);
  const TorchTensor tensor(object);
  if (tensor.LacksMemory(exchanged)) exchanged.data = nullptr;
  Tensor view = ViewOf(exchanged, false);
  tensor.RequireNoLazyFlags(exchanged.dtype.code == kDLComplex);
  return view;
}

Tensor ViewOfNumPy(nb::handle array, bool read_only) {
  const auto& fields = *reinterpret_cast<const NumPyArray*>(array.ptr());
  const DataType dtype = DataTypeOfNumPy(fields.dtype);
  const Tensor::Shape shape(fields.shape, fields.shape + fields.ndim);
  Tensor::Strides strides(fields.strides_bytes, fields.strides_bytes + fields.ndim);
  const auto element_size = static_cast<Tensor::Stride>(kDataTypeToSize.at(dtype));
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    Require((strides[dim] & (element_size - 1)) == 0 || shape[dim] <= 1,
            "its strides must be whole elements of ", element_size, " bytes, got ", strides[dim]);
    strides[dim] >>= __builtin_ctzll(element_size);
  }
  Tensor::Address address(fields.data);
  address.read_only = read_only || (fields.flags & NumPyArray::kWritable) == 0;
  return {address, shape, dtype, Device(), strides};
}

Tensor ViewOfExport(nb::handle exported, StreamSource& stream) {
  const nb::object source = exported.attr("source");
  const bool read_only = nb::cast<bool>(exported.attr("read_only"));
  stream = {nullptr, {}, PointerOf(exported.attr("stream"))};
  if (PyCapsule_CheckExact(source.ptr())) return ViewOfCapsule(source, read_only);
  if (RouteOf(source).is_numpy) return ViewOfNumPy(source, read_only);

  Tensor::Address address(PointerOf(source.attr("address")));
  address.read_only = read_only;
  const nb::object dtype = source.attr("dtype");
  const nb::object platform = source.attr("platform");
  return {address, DimensionsOf<Tensor::Size>(source.attr("shape")),
          kStringToDataType.at(nb::cast<std::string_view>(dtype)),
          Device(PlatformNamed(nb::cast<std::string_view>(platform)),
                 nb::cast<int>(source.attr("device_index"))),
          DimensionsOf<Tensor::Stride>(source.attr("strides"))};
}

}  // namespace infini::ops::python
