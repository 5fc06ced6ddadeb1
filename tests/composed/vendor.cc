// composed/vendor.h in our own CPU operators. It refuses whatever that header does not promise.

#include "composed/vendor.h"

#include <algorithm>
#include <initializer_list>

#include "core/check.h"
#include "core/overlap.h"
#include "core/views.h"
#include "infini/ops.h"

namespace infini::ops::composed::vendor {
namespace {

void Promised(bool condition, const char* promise) {
  if (!condition) Fail(Error::Kind::kBackend, "a promise to the vendor is broken: ", promise);
}

Tensor OnCpu(const Tensor& tensor) {
  Promised(tensor.device().type() == kPlatform && tensor.numel() > 0, "on the device, not empty");
  return {tensor.address(), tensor.shape(), tensor.dtype(), Device(), tensor.strides()};
}

// The last is the output.
void PromisedDense(std::size_t rank, std::initializer_list<Tensor> tensors) {
  const Tensor& out = *(tensors.end() - 1);
  for (const Tensor& tensor : tensors) {
    Promised(tensor.ndim() == rank && tensor.IsContiguous(), "contiguous, and of the right rank");
    Promised(&tensor == &out || !Overlap(tensor, out), "no overlap");
  }
}

}  // namespace

void Copy(Call& /*call*/, const Tensor& input, const Tensor& out) {
  RequireAlike("input", input, "out", out);
  RequireDataType("out", out,
                  {DataType::kUInt8, DataType::kFloat16, DataType::kFloat32, DataType::kInt64});
  Promised(out.ndim() >= 1 && out.ndim() <= kMostDimensions && !Overlap(input, out),
           "rank, overlap");
  Promised(std::ranges::min(input.strides()) >= 0 && std::ranges::min(out.strides()) >= 0,
           "strides");
  ops::Copy::Call(OnCpu(input), false, OnCpu(out));
}

bool CanCast(DataType from, DataType to) {
  return IsComputedInFloat(from) && IsComputedInFloat(to) &&
         (from == DataType::kFloat32) != (to == DataType::kFloat32);
}

void Cast(Call& /*call*/, const Tensor& input, const Tensor& out) {
  PromisedDense(1, {input, out});
  Promised(CanCast(input.dtype(), out.dtype()), "only casts that it has");
  ops::Cast::Call(OnCpu(input), OnCpu(out));
}

void Add(Call& /*call*/, const Tensor& input, const Tensor& other, float alpha, const Tensor& out) {
  PromisedDense(1, {input, other, out});
  RequireAlike("other", other, "input", input);
  ops::Add::Call(OnCpu(input), OnCpu(other), alpha, OnCpu(out));
}

void Multiply(Call& /*call*/, const Tensor& input, const Tensor& other, const Tensor& out) {
  PromisedDense(1, {input, other, out});
  RequireAlike("other", other, "input", input);
  Mul::Call(OnCpu(input), OnCpu(other), OnCpu(out));
}

void Activate(Call& /*call*/, Activation activation, const Tensor& input, const Tensor& out) {
  using enum Activation;
  PromisedDense(1, {input, out});
  RequireDataType("input", input, {DataType::kFloat32});
  Promised(kActivations.Covers(Features(activation)), "only activations that it has");
  if (activation == kRelu) return Relu::Call(OnCpu(input), OnCpu(out));
  if (activation == kSilu) return Silu::Call(OnCpu(input), OnCpu(out));
  if (activation == kSigmoid) return Sigmoid::Call(OnCpu(input), OnCpu(out));
  Gelu::Call(OnCpu(input), activation == kGelu ? "none" : "tanh", OnCpu(out));
}

void MultiplyMatrices(Call& /*call*/, const Tensor& a, const Tensor& b, const Tensor& out) {
  PromisedDense(3, {a, b.IsContiguous() ? b : Transpose(b, 1, 2), out});
  Matmul::Call(OnCpu(a), OnCpu(b), OnCpu(out));
}

void RmsNorm(Call& /*call*/, const Tensor& input, const Tensor& weight, float eps,
             const Tensor& out) {
  PromisedDense(2, {input, Unsqueeze(weight, 0), out});
  RequireSameDataType("weight", weight, "input", input);
  ops::RmsNorm::Call(OnCpu(input), OnCpu(weight), eps, OnCpu(out));
}

void Softmax(Call& /*call*/, const Tensor& input, const Tensor& out) {
  PromisedDense(2, {input, out});
  RequireDataType("input", input, {DataType::kFloat32});
  ops::Softmax::Call(OnCpu(input), 1, std::nullopt, OnCpu(out));
}

void GatherRows(Call& /*call*/, const Tensor& weight, const Tensor& ids, const Tensor& out) {
  PromisedDense(2, {weight, Unsqueeze(ids, 0), out});
  RequireDataType("ids", ids, {DataType::kInt32});
  Embedding::Call(OnCpu(weight), OnCpu(ids), OnCpu(out));
}

}  // namespace infini::ops::composed::vendor
