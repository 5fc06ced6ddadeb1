#include "ops/product/lowering.h"

#include <algorithm>

#include "core/kernel.h"
#include "core/strided.h"
#include "core/views.h"
#include "primitives/product/orientation.h"

namespace infini::ops {
namespace {

using Args = Product::Args;

enum Operand : std::int8_t { kA, kB, kAddend, kOut, kOperands };

MatrixView& ViewOf(Args& args, int operand) {
  MatrixView* const views[kOperands] = {&args.a, &args.b, &args.epilogue.addend, &args.out};
  return *views[operand];
}

using BatchDimension = StridedSpace<kOperands>::Dimension;

// The stride of the dimension `from_end` places before the last, as broadcasting sees it.
int64_t StrideFromEnd(const Tensor* tensor, size_t from_end) {
  if (tensor == nullptr || from_end >= tensor->ndim()) return 0;
  const size_t dim = tensor->ndim() - 1 - from_end;
  return tensor->shape()[dim] == 1 ? 0 : tensor->strides()[dim];
}

// Where all matrices of a batch share `b` and their rows follow on, they are one taller matrix.
bool FoldIntoRows(const BatchDimension& dimension, Args& args) {
  if (dimension.strides[kB] != 0) return false;
  for (const Operand operand : {kA, kAddend, kOut}) {
    const int64_t row_stride = ViewOf(args, operand).row_stride;
    if (args.m > 1 && dimension.strides[operand] != args.m * row_stride) return false;
  }
  for (const Operand operand : {kA, kAddend, kOut}) {
    if (args.m == 1) ViewOf(args, operand).row_stride = dimension.strides[operand];
  }
  args.m *= dimension.size;
  return true;
}

bool Merge(BatchDimension& inner, const BatchDimension& outer) {
  for (int operand = 0; operand < kOperands; ++operand) {
    if (outer.strides[operand] != inner.strides[operand] * inner.size) return false;
  }
  inner.size *= outer.size;
  return true;
}

template <typename Visit>
void ForEachSlice(const Args& args, Span<BatchDimension> dimensions, const Visit& visit) {
  if (dimensions.empty()) return visit(Oriented(args));
  for (int64_t index = 0; index < dimensions[0].size; ++index) {
    Args part = args;
    for (int operand = 0; operand < kOperands; ++operand) {
      void*& data = ViewOf(part, operand).data;
      if (data == nullptr) continue;
      const DataType dtype = operand == kOut ? args.OutDataType() : args.dtype;
      data = Advanced(data, index * dimensions[0].strides[operand], dtype);
    }
    ForEachSlice(part, {dimensions.data() + 1, dimensions.size() - 1}, visit);
  }
}

// Completes `args` from the tensors, and runs it over their leading dimensions. An operand without
// a tensor keeps the view that it has.
void RunOnTensors(const Context& context, Args& args, const Tensor* const (&tensors)[kOperands]) {
  const Tensor &a = *tensors[kA], &out = *tensors[kOut];
  if (out.numel() == 0) return;
  args.dtype = args.a.dtype = a.dtype();
  args.has_float32_output = out.dtype() != args.dtype;
  args.m = out.ndim() > 1 ? Dim(out, -2) : 1;
  args.k = Dim(a, -1);
  if (args.k == 0) args.epilogue.alpha = 1;  // An empty sum is 0 even if `alpha` is infinite.
  for (int operand = 0; operand < kOperands; ++operand) {
    if (const Tensor* tensor = tensors[operand]) {
      ViewOf(args, operand) = {tensor->data(), 0, StrideFromEnd(tensor, 1),
                               StrideFromEnd(tensor, 0)};
    }
  }

  BatchDimension batch[kMaxRank];
  size_t rank = 0;
  for (size_t from_end = 2; from_end < out.ndim(); ++from_end) {
    BatchDimension next{static_cast<int64_t>(out.shape()[out.ndim() - 1 - from_end]), {}};
    for (int operand = 0; operand < kOperands; ++operand) {
      next.strides[operand] = StrideFromEnd(tensors[operand], from_end);
    }
    if (next.size == 1 || FoldIntoRows(next, args)) continue;
    if (rank == 0 || !Merge(batch[rank - 1], next)) batch[rank++] = next;
  }
  NormalizeStrides(args);

  // The kernel takes the longest batch dimension, and a loop here takes any others.
  if (rank > 0) {
    BatchDimension& longest = *std::max_element(
        batch, batch + rank, [](const auto& x, const auto& y) { return x.size < y.size; });
    args.groups.count = longest.size;
    for (int operand = 0; operand < kOperands; ++operand) {
      ViewOf(args, operand).group_stride = longest.strides[operand];
    }
    longest = batch[--rank];
  }
  // Slices differ in alignment, so a later one may need a workspace that the first does not.
  if (rank > 0 && context.handle.workspace() != nullptr) {
    ForEachSlice(args, {batch, rank},
                 [&](const Args& slice) { Rehearse<Product>(context, slice); });
  }
  ForEachSlice(args, {batch, rank}, [&](const Args& slice) { Run<Product>(context, slice); });
}

}  // namespace

void RunTensorProduct(const Context& context, const TensorProduct& product) {
  const Tensor* addend = product.beta == 0 ? nullptr : product.addend;
  Args args;
  args.n = Dim(product.b, -1);
  args.b.dtype = product.b.dtype();
  args.epilogue.alpha = product.alpha;
  args.epilogue.beta = addend == nullptr ? 0 : product.beta;
  args.epilogue.is_gated = product.gate.has_value();
  args.epilogue.gate = product.gate.value_or(Gate());
  RunOnTensors(context, args, {&product.a, &product.b, addend, &product.out});
}

void RunOnRows(const Context& context, const Args& weights, const Tensor& input,
               const Tensor& out) {
  Args args = weights;
  RunOnTensors(context, args, {&input, nullptr, nullptr, &out});
}

}  // namespace infini::ops
