#include "infini/ops/add.h"

#include <ATen/ops/add.h>

#include <cstdint>

#include "primitives/elementwise/operators.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

// Torch adds no wide unsigned integers, and the signed ones wrap around to the same bits.
DataType Signed(DataType dtype) {
  if (dtype == DataType::kUInt8) return DataType::kInt8;
  if (dtype == DataType::kUInt16) return DataType::kInt16;
  if (dtype == DataType::kUInt32) return DataType::kInt32;
  return dtype == DataType::kUInt64 ? DataType::kInt64 : dtype;
}

Tensor AsSigned(const Tensor& tensor) {
  return {tensor.address(), tensor.shape(), Signed(tensor.dtype()), tensor.device(),
          tensor.strides()};
}

// Torch refuses a factor that does not fit the dtype, where we wrap it around.
c10::Scalar Wrapped(const Scalar& alpha, std::size_t bytes) {
  const auto bits = static_cast<std::uint64_t>(
      alpha.IsIntegral() ? alpha.integer : static_cast<std::int64_t>(alpha.real));
  const std::size_t unused = 64 - 8 * bytes;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

bool TorchAdd(const Context& /*context*/, const Add::Args& args) {
  const Tensor out = AsSigned(args.out);
  const at::Tensor input = Borrow(AsSigned(args.input));
  const at::Tensor other = Borrow(AsSigned(args.other));
  const bool is_float = input.is_floating_point();
  if (is_float && out.element_size() == 2 && args.alpha.real != 1) {
    // Torch would round `alpha` to 16 bits.
    Store(input.to(c10::kFloat).add(other.to(c10::kFloat), args.alpha.real), out);
    return true;
  }
  const c10::Scalar alpha = is_float ? args.alpha.real : Wrapped(args.alpha, out.element_size());
  at::Tensor result = Borrow(out);
  at::add_out(result, input, other, alpha);
  Store(result, out);
  return true;
}

[[maybe_unused]] const bool kAddAdded = AddKernel<Add, TorchAdd>(
    kHandWrittenSlot, "TorchAdd", Features(kFloats, DataType::kFloat64, kIntegers));

}  // namespace
}  // namespace infini::ops::torch_backend
