#include "python/dlpack.h"

#include "core/check.h"
#include "core/platform.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

struct Format {
  std::uint8_t code;
  std::uint8_t bits;
  DataType dtype;
};

constexpr Format kFormats[] = {
    {kDLFloat, 32, DataType::kFloat32},
    {kDLBfloat, 16, DataType::kBFloat16},
    {kDLFloat, 16, DataType::kFloat16},
    {kDLInt, 64, DataType::kInt64},
    {kDLInt, 32, DataType::kInt32},
    {kDLInt, 16, DataType::kInt16},
    {kDLInt, 8, DataType::kInt8},
    {kDLUInt, 64, DataType::kUInt64},
    {kDLUInt, 32, DataType::kUInt32},
    {kDLUInt, 16, DataType::kUInt16},
    {kDLUInt, 8, DataType::kUInt8},
    {kDLFloat, 64, DataType::kFloat64},
    {kDLComplex, 64, DataType::kComplex64},
    {kDLComplex, 128, DataType::kComplex128},
    {kDLBool, 8, DataType::kBool},
    {kDLFloat8_e4m3fn, 8, DataType::kFloat8E4M3},
    {kDLFloat8_e5m2, 8, DataType::kFloat8E5M2},
};

DataType DataTypeOf(DLDataType dtype) {
  for (const Format& format : kFormats) {
    if (format.code == dtype.code && format.bits == dtype.bits && dtype.lanes == 1) {
      return format.dtype;
    }
  }
  Fail(Error::Kind::kArgumentType, "its dtype is not supported (DLPack code ", dtype.code, ", ",
       dtype.bits, " bits, ", dtype.lanes, " lanes)");
}

Device DeviceOf(DLDevice device) {
  using Type = Device::Type;
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {CudaLikePlatform(), device.device_id};
    case kDLROCM:
      return {Type::kHygon, device.device_id};
    case kDLExtDev:  // PyTorch's one slot for a vendor's own device type.
      for (const Type type : {Type::kCambricon, Type::kAscend, Type::kMoore}) {
        if (FindPlatform(type) != nullptr) return {type, device.device_id};
      }
      break;
    default:
      break;
  }
  Fail(Error::Kind::kUnsupported, "its device is not supported (DLPack device type ",
       static_cast<int>(device.device_type), ")");
}

}  // namespace

Tensor ViewOf(const DLTensor& tensor, bool read_only) {
  Tensor::Address address(tensor.data);
  if (tensor.byte_offset != 0)
    address.pointer = static_cast<char*>(tensor.data) + tensor.byte_offset;
  address.read_only = read_only;
  const Tensor::Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  return {address, shape, DataTypeOf(tensor.dtype), DeviceOf(tensor.device),
          tensor.strides == nullptr
              ? Tensor::ContiguousStrides(shape)
              : Tensor::Strides(tensor.strides, tensor.strides + tensor.ndim)};
}

Tensor ViewOfCapsule(nb::handle capsule, bool read_only) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    return ViewOf(static_cast<const DLManagedTensor*>(managed)->dl_tensor, read_only);
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  Require(managed->version.major == DLPACK_MAJOR_VERSION, "its DLPack version must be ",
          DLPACK_MAJOR_VERSION, ", got ", managed->version.major);
  // Writing to a copy would be lost without a word.
  constexpr std::uint64_t kUnwritable =
      DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  return ViewOf(managed->dl_tensor, read_only || (managed->flags & kUnwritable) != 0);
}

const DLPackExchangeAPI* ExchangeApiOf(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  const bool is_usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                         api->dltensor_from_py_object_no_sync != nullptr;
  return is_usable ? api : nullptr;
}

}  // namespace infini::ops::python
