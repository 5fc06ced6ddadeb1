#include "python/dlpack_view.h"

#include "core/check.h"
#include "core/platform.h"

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
  Require(tensor.ndim == 0 || (tensor.ndim > 0 && tensor.shape != nullptr), "its rank is ",
          tensor.ndim, " but it has no such shape");
  Tensor::Address address(tensor.data);
  if (tensor.data != nullptr)
    address.pointer = static_cast<char*>(tensor.data) + tensor.byte_offset;
  address.read_only = read_only;
  const Tensor::Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  return {address, shape, DataTypeOf(tensor.dtype), DeviceOf(tensor.device),
          tensor.strides == nullptr
              ? Tensor::ContiguousStrides(shape)
              : Tensor::Strides(tensor.strides, tensor.strides + tensor.ndim)};
}

}  // namespace infini::ops::python
