#include "primitives/elementwise/elementwise.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/check.h"

namespace infini::ops {
namespace {

// Repeats `tensor` to `shape`, and then puts its dimensions in `order`.
Tensor Arrange(const Tensor& tensor, const Tensor::Shape& shape, const Tensor::Shape& order) {
  const Tensor repeated = BroadcastTo(tensor, shape).value();
  Tensor::Shape sizes;
  Tensor::Strides strides;
  for (const Tensor::Size dim : order) {
    sizes.push_back(shape[dim]);
    strides.push_back(repeated.strides()[dim]);
  }
  return {tensor.address(), sizes, tensor.dtype(), tensor.device(), strides};
}

Tensor HalfOfRows(const Gate& gate, const Tensor& rows, std::int64_t half) {
  const std::int64_t width = Dim(rows, -1) / 2;
  if (!gate.is_interleaved) return Narrow(rows, -1, half * width, width);
  const Tensor first = Narrow(rows, -1, half, width);
  Tensor::Strides strides = rows.strides();
  strides.back() *= 2;
  return {first.address(), first.shape(), rows.dtype(), rows.device(), strides};
}

}  // namespace

Tensor GateValues(const Gate& gate, const Tensor& rows) { return HalfOfRows(gate, rows, 0); }
Tensor UpValues(const Gate& gate, const Tensor& rows) { return HalfOfRows(gate, rows, 1); }

StridedSpace<3> ElementSpace(const Tensor& out, const Tensor& input, const Tensor& other) {
  const Tensor::Strides& strides = out.strides();
  const auto is_longer = [](Tensor::Stride a, Tensor::Stride b) {
    return std::abs(a) > std::abs(b);
  };
  if (input.shape() == out.shape() && other.shape() == out.shape() &&
      std::is_sorted(strides.begin(), strides.end(), is_longer)) {
    return {{&out, &input, &other}, out.ndim()};
  }
  Tensor::Shape order(out.ndim());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](Tensor::Size a, Tensor::Size b) { return is_longer(strides[a], strides[b]); });
  const Tensor arranged[] = {Arrange(out, out.shape(), order), Arrange(input, out.shape(), order),
                             Arrange(other, out.shape(), order)};
  return {{&arranged[0], &arranged[1], &arranged[2]}, out.ndim()};
}

void RequireRealNumbers(std::string_view name, const Tensor& tensor) {
  const DataType dtype = tensor.dtype();
  if (IsComputedInFloat(dtype) || dtype == DataType::kFloat64 || IsInteger(dtype)) return;
  Fail(Error::Kind::kArgumentType, name,
       " must be float16, bfloat16, float32, float64 or an integer, got ", dtype);
}

}  // namespace infini::ops
