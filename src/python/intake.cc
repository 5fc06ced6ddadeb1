#include "python/intake.h"

#include <nanobind/stl/string_view.h>

#include <cstring>
#include <iterator>
#include <utility>

#include "core/check.h"
#include "core/platform.h"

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

const PyTypeObject* BaseNamed(const PyTypeObject* type, std::string_view name) {
  while (type != nullptr && type->tp_name != name) type = type->tp_base;
  return type;
}

void LocateFlags(Route& route) {
  const nb::object place = nb::module_::import_("infini.ops._lazy_flags").attr("locate")();
  if (place.is_none()) return;
  route.impl_offset = nb::cast<std::size_t>(place[0]);
  route.keys_offset = nb::cast<std::size_t>(place[1]);
  route.flag_bits = nb::cast<std::uint64_t>(place[2]);
}

bool MayHaveFlags(nb::handle tensor, const Route& route) {
  if (route.flag_bits == 0) return true;
  const char* impl = nullptr;
  std::memcpy(&impl, reinterpret_cast<const char*>(tensor.ptr()) + route.impl_offset, sizeof(impl));
  std::uint64_t keys = 0;
  std::memcpy(&keys, impl + route.keys_offset, sizeof(keys));
  return (keys & route.flag_bits) != 0;
}

Route MakeRoute(PyTypeObject* type) {
  const nb::handle type_object(reinterpret_cast<PyObject*>(type));
  Route route{type};
  if (BaseNamed(type, "numpy.ndarray") != nullptr) {
    // A masked array's mask would be lost, so it goes the slow way and is refused there.
    route.is_numpy = !nb::hasattr(type_object, "mask");
    return route;
  }
  route.exchange_api = ExchangeApiOf(type_object);
  if (const PyTypeObject* base = BaseNamed(type, "torch._C.TensorBase")) {
    // Borrowed from the base class, which lives as long as `type` does.
    route.is_negated = PyDict_GetItemString(base->tp_dict, "is_neg");
    route.is_conjugated = PyDict_GetItemString(base->tp_dict, "is_conj");
    if (route.is_negated == nullptr || route.is_conjugated == nullptr) route.exchange_api = nullptr;
    // The exchange API knows neither the current stream nor the layouts of a vendor's own device.
    using enum Device::Type;
    if (FindPlatform(kCambricon) || FindPlatform(kAscend) || FindPlatform(kMoore)) {
      route.exchange_api = nullptr;
    }
    if (route.exchange_api != nullptr) LocateFlags(route);
  }
  return route;
}

bool Holds(PyObject* method, nb::handle object) {
  if (method == nullptr) return false;
  const nb::object answer = nb::steal(PyObject_CallOneArg(method, object.ptr()));
  if (!answer.is_valid()) throw nb::python_error();
  return answer.ptr() == Py_True;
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

Tensor ViewByExchange(nb::handle object, const Route& route, StreamSource& stream) {
  DLTensor exchanged;
  if (route.exchange_api->dltensor_from_py_object_no_sync(object.ptr(), &exchanged) != 0) {
    throw nb::python_error();
  }
  if (MayHaveFlags(object, route)) {
    Require(!Holds(route.is_negated, object), "it is lazily negated; pass its `resolve_neg()`");
    Require(exchanged.dtype.code != kDLComplex || !Holds(route.is_conjugated, object),
            "it is lazily conjugated; pass its `resolve_conj()`");
  }
  stream = {route.exchange_api, exchanged.device, nullptr};
  return ViewOf(exchanged, false);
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
