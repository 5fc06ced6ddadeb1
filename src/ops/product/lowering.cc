#include "ops/product/lowering.h"

#include <algorithm>
#include <utility>

#include "core/kernel.h"
#include "core/strided.h"
#include "core/views.h"

namespace infini::ops {
namespace {

using Args = MatrixProduct::Args;

enum Operand : std::int8_t { kA, kB, kAddend, kOut, kOperands };
constexpr MatrixView Args::*kViews[kOperands] = {&Args::a, &Args::b, &Args::addend, &Args::out};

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
    const int64_t row_stride = (args.*kViews[operand]).row_stride;
    if (args.m > 1 && dimension.strides[operand] != args.m * row_stride) return false;
  }
  for (const Operand operand : {kA, kAddend, kOut}) {
    if (args.m == 1) (args.*kViews[operand]).row_stride = dimension.strides[operand];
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

// The stride of a dimension of size 1 means nothing, so it gets the one that fast kernels look for.
void NormalizeStrides(Args& args) {
  if (args.k == 1) args.a.column_stride = args.b.row_stride = 1;
  if (args.n == 1) {
    args.b.column_stride = args.k;
    args.addend.column_stride = args.out.column_stride = 1;
  }
  if (args.m == 1) {
    args.a.row_stride = args.k;
    args.addend.row_stride = 0;
    args.out.row_stride = args.n;
  }
}

void RunAlong(const Context& context, const Args& args, Span<BatchDimension> dimensions,
              ProductRunner run) {
  if (dimensions.empty()) return run(context, args);
  const auto element_size = static_cast<int64_t>(kDataTypeToSize.at(args.dtype));
  for (int64_t index = 0; index < dimensions[0].size; ++index) {
    Args part = args;
    for (int operand = 0; operand < kOperands; ++operand) {
      void*& data = (part.*kViews[operand]).data;
      if (data == nullptr) continue;
      data = static_cast<char*>(data) + index * dimensions[0].strides[operand] * element_size;
    }
    RunAlong(context, part, {dimensions.data() + 1, dimensions.size() - 1}, run);
  }
}

// Kernels are tuned for rows of `out` that are dense, and for few of them rather than few columns.
void RunOriented(const Context& context, const Args& args) {
  const bool dense_columns = args.out.row_stride == 1 && args.out.column_stride != 1;
  if (args.m == 1 || (args.n > 1 && !dense_columns)) return Run<MatrixProduct>(context, args);
  Args transposed = args;
  std::swap(transposed.a, transposed.b);
  std::swap(transposed.m, transposed.n);
  for (const auto view : kViews) {
    std::swap((transposed.*view).row_stride, (transposed.*view).column_stride);
  }
  NormalizeStrides(transposed);
  Run<MatrixProduct>(context, transposed);
}

}  // namespace

void ForEachProduct(const Context& context, const TensorProduct& product, ProductRunner run) {
  const Tensor& out = product.out;
  if (out.numel() == 0) return;
  const Tensor* addend = product.beta == 0 ? nullptr : product.addend;
  const Tensor* const tensors[kOperands] = {&product.a, &product.b, addend, &out};

  Args args;
  args.dtype = out.dtype();
  args.m = Dim(out, -2);
  args.n = Dim(product.b, -1);
  args.k = Dim(product.a, -1);
  args.alpha = args.k == 0 ? 1 : product.alpha;  // An empty sum is 0 even if `alpha` is infinite.
  args.beta = addend == nullptr ? 0 : product.beta;
  for (int operand = 0; operand < kOperands; ++operand) {
    const Tensor* tensor = tensors[operand];
    args.*kViews[operand] = {tensor == nullptr ? nullptr : tensor->data(), 0,
                             StrideFromEnd(tensor, 1), StrideFromEnd(tensor, 0)};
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
    args.batch = longest.size;
    for (int operand = 0; operand < kOperands; ++operand) {
      (args.*kViews[operand]).batch_stride = longest.strides[operand];
    }
    longest = batch[--rank];
  }
  RunAlong(context, args, {batch, rank}, run);
}

void RunTensorProduct(const Context& context, const TensorProduct& product) {
  ForEachProduct(context, product, RunOriented);
}

}  // namespace infini::ops
