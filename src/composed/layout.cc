#include "composed/layout.h"

#include <algorithm>
#include <cstdint>

#include "composed/vendor.h"
#include "core/overlap.h"
#include "core/views.h"
#include "primitives/elementwise/any_element.h"

namespace infini::ops::composed {
namespace {

// A copy needs only the size of an element, so four dtypes serve for all.
Tensor AsCopied(const Tensor& tensor) {
  const std::size_t bytes = tensor.element_size();
  DataType dtype = bytes == 1 ? DataType::kUInt8 : DataType::kFloat16;
  if (bytes > 2) dtype = bytes == 4 ? DataType::kFloat32 : DataType::kInt64;
  const Tensor view(tensor.address(), tensor.shape(), dtype, tensor.device(), tensor.strides());
  return view.ndim() == 0 ? Unsqueeze(view, 0) : view;
}

Tensor Converted(Call& call, const Tensor& tensor, DataType dtype) {
  if (!vendor::CanCast(tensor.dtype(), dtype)) {  // From one 16-bit float to the other.
    return Converted(call, Converted(call, tensor, DataType::kFloat32), dtype);
  }
  const Tensor result = call.Empty(tensor.shape(), dtype);
  vendor::Cast(call, Flat(Dense(call, tensor)), Flat(result));
  return result;
}

}  // namespace

bool AreAddressable(std::initializer_list<const Tensor*> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor* tensor) {
    if (tensor == nullptr) return true;
    return tensor->ndim() <= vendor::kMostDimensions && tensor->numel() <= INT32_MAX &&
           tensor->element_size() <= sizeof(std::int64_t) &&
           std::ranges::all_of(tensor->strides(),
                               [](Tensor::Stride stride) { return stride >= 0; });
  });
}

Tensor Reshaped(const Tensor& tensor, const Tensor::Shape& shape) {
  return {tensor.address(), shape, tensor.dtype(), tensor.device()};
}

bool CanConvert(DataType from, DataType to) {
  return from == to || vendor::CanCast(from, to) ||
         (IsComputedInFloat(from) && IsComputedInFloat(to));
}

void Assign(Call& call, const Tensor& input, const Tensor& out) {
  if (out.numel() == 0) return;
  const Tensor source = input.dtype() == out.dtype() ? input : Converted(call, input, out.dtype());
  const Tensor expanded = BroadcastTo(source, out.shape()).value_or(source);
  if (!SameView(expanded, out)) vendor::Copy(call, AsCopied(expanded), AsCopied(out));
}

Tensor Dense(Call& call, const Tensor& tensor, DataType dtype) {
  if (tensor.dtype() != dtype) return Converted(call, tensor, dtype);
  if (tensor.IsContiguous()) return Reshaped(tensor, tensor.shape());
  const Tensor result = call.Empty(tensor.shape(), dtype);
  Assign(call, tensor, result);
  return result;
}

Tensor Uploaded(Call& call, const void* contiguous, const Tensor::Shape& shape, DataType dtype) {
  const Tensor result = call.Empty(shape, dtype);
  VendorRuntime::Synchronize(call.stream());  // Earlier work may still be using the scratch.
  VendorRuntime::Upload(result.data(), contiguous, result.numel() * result.element_size());
  return result;
}

Tensor Constant(Call& call, const Scalar& value, DataType dtype, const Tensor::Shape& shape) {
  const Tensor element = Uploaded(call, ElementBytes(value, dtype).bytes, {}, dtype);
  return {element.address(), shape, dtype, call.device(), Tensor::Strides(shape.size(), 0)};
}

std::vector<char> Downloaded(Call& call, const Tensor& tensor) {
  const Tensor dense = Dense(call, tensor);
  std::vector<char> bytes(tensor.numel() * tensor.element_size());
  VendorRuntime::Synchronize(call.stream());
  VendorRuntime::Download(bytes.data(), dense.data(), bytes.size());
  return bytes;
}

Tensor Scaled(Call& call, const Tensor& input, double factor) {
  const Tensor values = Dense(call, input, DataType::kFloat32);
  if (factor == 1) return values;
  const Tensor factors = Constant(call, Scalar::Float(factor), DataType::kFloat32, input.shape());
  const Tensor result = call.Empty(input.shape(), DataType::kFloat32);
  vendor::Multiply(call, Flat(values), Flat(Dense(call, factors)), Flat(result));
  return result;
}

void ApplyGate(Call& call, const Gate& gate, const Tensor& g, const Tensor& u, const Tensor& out) {
  const Tensor activated = call.Empty(out.shape(), DataType::kFloat32);
  const Tensor product = call.Empty(out.shape(), DataType::kFloat32);
  vendor::Activate(call, gate.activation, Flat(Dense(call, g, DataType::kFloat32)),
                   Flat(activated));
  vendor::Multiply(call, Flat(activated), Flat(Dense(call, u, DataType::kFloat32)), Flat(product));
  Assign(call, product, out);
}

}  // namespace infini::ops::composed
