// The out-of-line parts of the public value types.

#include "infini/ops/tensor.h"

#include "core/check.h"

namespace infini::ops {

Error::Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
Error::~Error() = default;

std::string Tensor::ToString() const {
  return Join({"Tensor(shape=", shape_, ", strides=", strides_, ", dtype=", dtype_,
               ", device=", device_, ")"});
}

namespace detail {

void FailOnUnknownDataType(std::string_view name) {
  Fail(Error::Kind::kArgumentType, "there is no dtype named '", name, "'");
}

void FailOnUnknownDataType(DataType dtype) {
  Fail(Error::Kind::kArgumentType, "there is no dtype numbered ", static_cast<int>(dtype));
}

void FailOnRank(std::size_t rank) {
  Fail(Error::Kind::kArgument, "a tensor's rank must be at most ", kMaxRank, ", got ", rank);
}

void FailOnDimension(const Tensor& tensor, std::ptrdiff_t dim) {
  Fail(Error::Kind::kArgument, "a tensor of shape ", tensor.shape(), " has no dimension ", dim);
}

void FailOnStrideCount(const Tensor& tensor) {
  Fail(Error::Kind::kArgument, "shape ", tensor.shape(), " and strides ", tensor.strides(),
       " must have the same length");
}

}  // namespace detail
}  // namespace infini::ops
