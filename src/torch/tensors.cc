#include "torch/tensors.h"

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <cstdlib>
#include <utility>

#include "core/check.h"
#include "torch/call.h"

namespace infini::ops::torch_backend {
namespace {

// ATen resizes an `out` of the wrong shape and carries on. On this tensor the attempt throws.
// `TensorImpl`'s own setter for the flag ignores its argument, hence the subclass.
class FixedTensorImpl final : public c10::TensorImpl {
 public:
  FixedTensorImpl(c10::Storage storage, c10::ScalarType dtype, c10::DispatchKey key,
                  c10::IntArrayRef sizes, c10::IntArrayRef strides)
      : TensorImpl(std::move(storage), key, c10::scalarTypeToTypeMeta(dtype)) {
    set_sizes_and_strides(sizes, strides);
    allow_tensor_metadata_change_ = false;
  }
};

bool IsReversed(const Tensor& tensor, std::size_t dim) {
  return tensor.strides()[dim] < 0 && tensor.shape()[dim] > 1;
}

c10::SmallVector<std::int64_t> ReversedDimensions(const Tensor& tensor) {
  c10::SmallVector<std::int64_t> dims;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (IsReversed(tensor, dim)) dims.push_back(static_cast<std::int64_t>(dim));
  }
  return dims;
}

// The tensor's elements in the order of their addresses: each reversed dimension is flipped.
at::Tensor AscendingView(const Tensor& tensor) {
  std::int64_t sizes[kMaxRank];
  std::int64_t strides[kMaxRank];
  std::int64_t below = 0;
  std::int64_t span = 0;
  if (tensor.numel() > 0) span = 1;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    sizes[dim] = static_cast<std::int64_t>(tensor.shape()[dim]);
    strides[dim] = std::abs(tensor.strides()[dim]);
    const std::int64_t reach = span > 0 ? (sizes[dim] - 1) * strides[dim] : 0;
    span += reach;
    if (IsReversed(tensor, dim)) below += reach;
  }
  const auto element_size = static_cast<std::int64_t>(tensor.element_size());
  const c10::Device device = ToAten(tensor.device());
  const c10::ScalarType dtype = ToScalarType(tensor.dtype());
  c10::Storage storage =
      BorrowStorage(DataAs<char>(tensor) - below * element_size, span, dtype, device);
  return at::detail::make_tensor<FixedTensorImpl>(
      std::move(storage), dtype, c10::computeDispatchKey(dtype, c10::kStrided, device),
      c10::IntArrayRef(sizes, tensor.ndim()), c10::IntArrayRef(strides, tensor.ndim()));
}

}  // namespace

c10::ScalarType ToScalarType(DataType dtype) {
  // In the order of our enumerators.
  static constexpr c10::ScalarType kTypes[] = {
      c10::kChar,         c10::kShort,         c10::kInt,    c10::kLong,
      c10::kByte,         c10::kUInt16,        c10::kUInt32, c10::kUInt64,
      c10::kHalf,         c10::kBFloat16,      c10::kFloat,  c10::kDouble,
      c10::kComplexFloat, c10::kComplexDouble, c10::kBool,   c10::kFloat8_e4m3fn,
      c10::kFloat8_e5m2,
  };
  static_assert(std::size(kTypes) == detail::kDataTypeCount);
  return kTypes[&detail::FactsOf(dtype) - detail::kDataTypes];
}

c10::Scalar ToAten(const Scalar& scalar) {
  switch (scalar.kind) {
    case Scalar::Kind::kBool:
      return scalar.integer != 0;
    case Scalar::Kind::kInt:
      return scalar.integer;
    case Scalar::Kind::kUInt:
      return static_cast<std::uint64_t>(scalar.integer);
    case Scalar::Kind::kComplex:
      return c10::complex<double>(scalar.real, scalar.imag);
    case Scalar::Kind::kFloat:
      break;
  }
  return scalar.real;
}

bool CanShare(const Tensor& tensor) {
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (IsReversed(tensor, dim)) return false;
  }
  return true;
}

at::Tensor Borrow(const Tensor& tensor) {
  if (CanShare(tensor)) return AscendingView(tensor);
  return AscendingView(tensor).flip(ReversedDimensions(tensor));
}

std::optional<at::Tensor> Borrow(const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  return Borrow(*tensor);
}

bool StillViews(const at::Tensor& borrowed, const Tensor& tensor) {
  if (Tensor::Shape(borrowed.sizes()) != tensor.shape()) return false;
  if (borrowed.is_conj() || borrowed.is_neg()) return false;
  if (borrowed.scalar_type() != ToScalarType(tensor.dtype())) return false;
  if (borrowed.numel() == 0) return true;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] > 1 && borrowed.strides()[dim] != tensor.strides()[dim]) return false;
  }
  return borrowed.const_data_ptr() == tensor.data();
}

void RequireFits(std::string_view name, const Tensor& out, const at::Tensor& result) {
  Require(result.dim() <= static_cast<std::int64_t>(kMaxRank), name,
          " cannot hold a result of rank ", result.dim());
  RequireShape(name, out, result.sizes());
  if (result.scalar_type() != ToScalarType(out.dtype())) {
    Fail(Error::Kind::kArgumentType, name, " must have the result's dtype, ",
         c10::toString(result.scalar_type()), ", got ", out.dtype());
  }
}

void Store(const at::Tensor& result, const Tensor& out) {
  if (StillViews(result, out)) return;
  const at::Tensor target = AscendingView(out);
  if (CanShare(out)) {
    target.copy_(result);
  } else {
    target.copy_(result.expand_as(target).flip(ReversedDimensions(out)));
  }
}

}  // namespace infini::ops::torch_backend
