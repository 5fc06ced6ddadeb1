// The products that cuBLASLt serves: all but those of few rows, where its strides allow.

#include <cstdint>

#include "gpu/launch.h"
#include "gpu/nvidia/cublas_lt.h"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"
#include "gpu/scratch.h"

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

bool CublasLtProduct(const Context& context, const MatrixProduct::Args& args) {
  if (IsLinear(args) && args.m <= kDotRows) return false;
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

constexpr int kScaleThreads = 256;
constexpr int kScaleColumns = 4 * kScaleThreads;

// A block owns `kScaleColumns` of one row at a time.
template <typename T>
__global__ void ScaleSumsKernel(const ScaledInt8Product::Args args, const MatrixView sums,
                                std::int64_t pieces_per_row) {
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t piece = blockIdx.x; piece < args.m * pieces_per_row; piece += gridDim.x) {
    const std::int64_t row = piece / pieces_per_row;
    const std::int64_t first = piece % pieces_per_row * kScaleColumns + threadIdx.x;
    std::int32_t held[kScaleColumns / kScaleThreads];
#pragma unroll
    for (int i = 0; i < kScaleColumns / kScaleThreads; ++i) {
      const std::int64_t column = first + i * kScaleThreads;
      held[i] = column < args.n ? *sums.At<const std::int32_t>(0, row, column) : 0;
    }
#pragma unroll
    for (int i = 0; i < kScaleColumns / kScaleThreads; ++i) {
      const std::int64_t column = first + i * kScaleThreads;
      if (column < args.n) StoreSum<T>(args, 0, row, column, held[i]);
    }
  }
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
  const auto pieces_per_row = CeilDiv<std::int64_t>(args.n, kScaleColumns);
  Launch(context,
         args.dtype == DataType::kFloat16 ? ScaleSumsKernel<Half> : ScaleSumsKernel<BFloat16>,
         {GridFor(args.m * pieces_per_row), kScaleThreads}, args, sums, pieces_per_row);
  return true;
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, CublasLtProduct, Level::kSm80);
INFINI_OPS_GPU_KERNEL(ScaledInt8Product, CublasLtInt8Product, Level::kSm80);

}  // namespace
}  // namespace infini::ops::gpu
