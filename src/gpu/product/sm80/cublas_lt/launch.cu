// The products that cuBLASLt serves: all but those of few rows, where its strides allow.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/check.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/product/finish_sums.cuh"
#include "gpu/product/layout.h"
#include "gpu/product/sm80/cublas_lt/plan.h"

namespace infini::ops::gpu {
namespace {

cudaDataType CudaType(DataType dtype) {
  if (dtype == DataType::kFloat16) return CUDA_R_16F;
  return dtype == DataType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

// Whether a matrix with one contiguous dimension consists of whole aligned 16-byte vectors.
bool IsAligned(const MatrixView& view, std::int64_t rows, std::int64_t columns, DataType dtype) {
  const std::int64_t sizes =
      view.column_stride == 1 ? columns | view.row_stride : rows | view.column_stride;
  const std::size_t bytes = (sizes | view.batch_stride) * kDataTypeToSize.at(dtype);
  return (reinterpret_cast<std::uintptr_t>(view.data) | bytes) % 16 == 0;
}

// cuBLASLt's kernels for unaligned operands round the product before they add a bias.
bool HasEpilogueBias(const MatrixProduct::Args& args) {
  const MatrixView& addend = args.addend;
  return args.beta == 1 && addend.row_stride == 0 && addend.column_stride == 1 &&
         addend.batch_stride == 0 && addend.data != args.out.data &&
         IsAligned(addend, 1, args.n, args.dtype) &&
         IsAligned(args.a, args.m, args.k, args.dtype) &&
         IsAligned(args.b, args.k, args.n, args.dtype) &&
         IsAligned(args.out, args.m, args.n, args.dtype);
}

// Leaves `a @ b` of an fp16 product in the fp32 `sums`, a stretch of the depth at a time. The error
// of a stretch grows as its length to the power 1.5, hence the root.
bool SumInStretches(const Context& context, const MatrixProduct::Args& args, const MatrixView& sums,
                    void* workspace) {
  static constexpr float kOne = 1, kZero = 0;
  const double count = std::ceil(std::sqrt(static_cast<double>(args.k) / kLongestTruncatedSum));
  const auto length = RoundUp<std::int64_t>(CeilDiv(args.k, static_cast<std::int64_t>(count)), 64);
  for (std::int64_t first = 0; first < args.k; first += length) {
    MatrixView a = args.a, b = args.b;
    a.data = a.At<Half>(0, 0, first);
    b.data = b.At<Half>(0, first, 0);
    auto plan = LtPlan::Make(context, {CUDA_R_16F, CUDA_R_32F, args.batch, args.m, args.n,
                                       std::min(length, args.k - first), a, b, sums, nullptr, &kOne,
                                       first == 0 ? &kZero : &kOne});
    if (!plan || !plan->Run(context, workspace)) return false;
  }
  return true;
}

// Takes the columns in panels, which bounds the memory for their sums.
bool ProductOfLongSums(const Context& context, const MatrixProduct::Args& args) {
  constexpr std::int64_t kPanelSums = 16 << 20, kLeastColumns = 256;
  const std::int64_t rows = args.batch * args.m;
  const std::int64_t columns =
      std::min(RoundUp(CeilDiv(kPanelSums, rows), kLeastColumns), RoundUp<std::int64_t>(args.n, 4));
  const Scratch sums_memory(context, rows * columns * sizeof(float));
  const Scratch workspace(context, LtPlan::kMaxWorkspaceBytes);
  const MatrixView sums{sums_memory.data(), args.m * columns, columns, 1};
  for (std::int64_t first = 0; first < args.n; first += columns) {
    MatrixProduct::Args panel = args;
    panel.n = std::min(columns, args.n - first);
    for (MatrixView* view : {&panel.b, &panel.addend, &panel.out}) {
      if (view->data != nullptr) view->data = view->At<Half>(0, 0, first);
    }
    if (!SumInStretches(context, panel, sums, workspace.data())) {
      if (first == 0) return false;
      Fail(Error::Kind::kBackend, "cuBLASLt refused the columns from ", first, " on");
    }
    FinishSums<Half, float, 8>(context, panel, args.batch, {sums});
  }
  return true;
}

bool CublasLtProduct(const Context& context, const MatrixProduct::Args& args) {
  if (HasFewRows(args)) return false;
  if (HasLongHalfSums(args)) return ProductOfLongSums(context, args);
  const bool has_bias = HasEpilogueBias(args);
  const float beta = has_bias ? 0 : args.beta;
  const cudaDataType type = CudaType(args.dtype);
  // cuBLASLt broadcasts nothing but a bias, so any other addend is first copied to `out`.
  auto plan =
      LtPlan::Make(context, {type, type, args.batch, args.m, args.n, args.k, args.a, args.b,
                             args.out, has_bias ? args.addend.data : nullptr, &args.alpha, &beta});
  if (!plan) return false;
  const Scratch workspace(context, plan->workspace_bytes());
  if (beta != 0 && args.addend.data != args.out.data) {
    MatrixProduct::Args copy = args;
    copy.k = 0;
    copy.alpha = copy.beta = 1;
    Run<MatrixProduct>(context, copy);
  }
  return plan->Run(context, workspace.data());
}

// cuBLASLt gives the exact int32 sums, and a second kernel scales them.
bool CublasLtInt8Product(const Context& context, const ScaledInt8Product::Args& args) {
  static constexpr std::int32_t kOne = 1, kZero = 0;
  MatrixView sums{nullptr, 0, RoundUp<std::int64_t>(args.n, 4), 1};
  LtProblem problem{CUDA_R_8I, CUDA_R_32I, 1,    args.m,  args.n, args.k,
                    args.a,    args.b,     sums, nullptr, &kOne,  &kZero};
  if (!LtPlan::Make(context, problem)) return false;  // Before taking scratch for nothing.
  const Scratch sums_memory(context, args.m * sums.row_stride * sizeof(std::int32_t));
  problem.out.data = sums.data = sums_memory.data();
  auto plan = LtPlan::Make(context, problem);
  if (!plan || !plan->Run(context, Scratch(context, plan->workspace_bytes()).data())) return false;
  args.dtype == DataType::kFloat16
      ? FinishSums<Half, std::int32_t, 8>(context, args, 1, {sums})
      : FinishSums<BFloat16, std::int32_t, 8>(context, args, 1, {sums});
  return true;
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, CublasLtProduct, Level::kSm80, Features());
INFINI_OPS_GPU_KERNEL(ScaledInt8Product, CublasLtInt8Product, Level::kSm80, Features());

}  // namespace
}  // namespace infini::ops::gpu
