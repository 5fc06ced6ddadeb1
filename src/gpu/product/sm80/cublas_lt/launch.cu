// The products that cuBLASLt serves: those of many rows, where its strides allow.

#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/product/finish_sums.cuh"
#include "gpu/product/layout.h"
#include "gpu/product/sm80/cublas_lt/fp8.h"
#include "gpu/product/sm80/cublas_lt/plan.h"

namespace infini::ops::gpu {
namespace {

cudaDataType CudaType(DataType dtype) {
  if (dtype == DataType::kFloat16) return CUDA_R_16F;
  if (dtype == DataType::kBFloat16) return CUDA_R_16BF;
  if (dtype != DataType::kFloat32) FailOnUnhandled(dtype);
  return CUDA_R_32F;
}

// Whether a matrix with one contiguous dimension consists of whole aligned 16-byte vectors.
bool IsAligned(const MatrixView& view, std::int64_t rows, std::int64_t columns, DataType dtype) {
  const std::int64_t sizes =
      view.column_stride == 1 ? columns | view.row_stride : rows | view.column_stride;
  const std::size_t bytes = (sizes | view.group_stride) * kDataTypeToSize.at(dtype);
  return (reinterpret_cast<std::uintptr_t>(view.data) | bytes) % 16 == 0;
}

// cuBLASLt's kernels for unaligned operands round the product before they add a bias.
bool HasEpilogueBias(const Product::Args& args) {
  const MatrixView& addend = args.epilogue.addend;
  return args.epilogue.beta == 1 && !args.has_float32_output && addend.row_stride == 0 &&
         addend.column_stride == 1 && addend.group_stride == 0 && addend.data != args.out.data &&
         IsAligned(addend, 1, args.n, args.dtype) &&
         IsAligned(args.a, args.m, args.k, args.a.dtype) &&
         IsAligned(args.b, args.k, args.n, args.b.dtype) &&
         IsAligned(args.out, args.m, args.n, args.dtype);
}

bool Multiply(const Context& context, const LtProblem& problem) {
  auto plan = LtPlan::Make(context, problem);
  return plan && plan->Run(context, Scratch(context, plan->workspace_bytes()).data());
}

// Sums pass through scratch memory as fp32 or int32, in rows of whole 16-byte vectors.
std::int64_t SumsPerRow(const Product::Args& args) { return RoundUp<std::int64_t>(args.n, 4); }

std::size_t BytesOfSums(const Product::Args& args) {
  return args.groups.count * args.m * SumsPerRow(args) * sizeof(float);
}

// cuBLASLt gives the raw sums, and a second kernel applies any scales and the epilogue.
template <typename Sum, bool kIsScaled>
bool MultiplyThenFinish(const Context& context, const Product::Args& args, cudaDataType input_type,
                        cudaDataType sum_type) {
  static constexpr Sum kOne = 1, kZero = 0;
  const std::int64_t batch = args.groups.count, row_stride = SumsPerRow(args);
  MatrixView sums{nullptr, batch == 1 ? 0 : args.m * row_stride, row_stride, 1};
  LtProblem problem{input_type, sum_type, batch, args.m,  args.n, args.k,
                    args.a,     args.b,   sums,  nullptr, &kOne,  &kZero};
  if (!LtPlan::Make(context, problem)) return false;  // Before taking scratch for nothing.
  const Scratch sums_memory(context, BytesOfSums(args));
  problem.out.data = sums.data = sums_memory.data();
  if (!Multiply(context, problem)) return false;
  DispatchHalfFloat(args.dtype, [&](auto zero) {
    FinishSums<decltype(zero), Sum, 8, kIsScaled>(context, args, {sums});
  });
  return true;
}

bool CublasLtProduct(const Context& context, const Product::Args& args) {
  if (SuitsDotProduct(args)) return false;
  const MatrixView& addend = args.epilogue.addend;
  const bool has_bias = HasEpilogueBias(args);
  const float beta = has_bias ? 0 : args.epilogue.beta;
  // The library may round a product before it adds `beta * out`, so any other bias waits for the
  // fp32 sums. A whole matrix does not: that is a residual, which is not worth a further pass.
  if (beta != 0 && args.OutDataType() != DataType::kFloat32 &&
      (addend.row_stride == 0 || addend.column_stride == 0)) {
    return BytesOfSums(args) <= AvailableScratch(context) &&
           MultiplyThenFinish<float, /*kIsScaled=*/false>(context, args, CudaType(args.dtype),
                                                          CUDA_R_32F);
  }
  auto plan =
      LtPlan::Make(context, {CudaType(args.dtype), CudaType(args.OutDataType()), args.groups.count,
                             args.m, args.n, args.k, args.a, args.b, args.out,
                             has_bias ? addend.data : nullptr, &args.epilogue.alpha, &beta});
  if (!plan) return false;
  const Scratch workspace(context, plan->workspace_bytes());
  if (beta != 0 && addend.data != args.out.data) {  // cuBLASLt finds the addend in `out`.
    Product::Args copy = args;
    copy.k = 0;
    copy.epilogue.alpha = copy.epilogue.beta = 1;
    Run<Product>(context, copy);
  }
  return plan->Run(context, workspace.data());
}

bool CublasLtInt8Product(const Context& context, const Product::Args& args) {
  return MultiplyThenFinish<std::int32_t, /*kIsScaled=*/true>(context, args, CUDA_R_8I, CUDA_R_32I);
}

// Whether there is one scale for each factor, or one for each of its lines, with no gaps. They must
// be as aligned as cuBLASLt's other operands.
bool HasLibraryScales(const Product::Args& args) {
  const FactorScales &a = args.a.scales, &b = args.b.scales;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(a.data) | reinterpret_cast<std::uintptr_t>(b.data);
  return addresses % 16 == 0 && a.line_stride == b.line_stride &&
         (a.line_stride == 0 || (a.line_stride == 1 && !b.has_line_blocks));
}

bool CublasLtFp8Product(const Context& context, const Product::Args& args) {
  return TryCublasLtFp8(context, args) ||
         (IsVectorLinear(args) &&
          MultiplyThenFinish<float, /*kIsScaled=*/true>(context, args, CUDA_R_8F_E4M3, CUDA_R_32F));
}

INFINI_OPS_GPU_KERNEL(Product, CublasLtProduct, Level::kSm80,
                      Features(kFloats, Product::Feature::kBatch, Product::Feature::kFloat32Output),
                      /*priority=*/1);
INFINI_OPS_GPU_KERNEL(Product, CublasLtInt8Product, Level::kSm80, Features(DataType::kInt8));
INFINI_OPS_GPU_KERNEL(Product, CublasLtFp8Product, Level::kSm80, Features(DataType::kFloat8E4M3),
                      /*priority=*/4);

}  // namespace

bool TryCublasLtFp8(const Context& context, const Product::Args& args) {
  static constexpr float kZero = 0;
  const void* const addend = args.epilogue.addend.data;
  return IsVectorLinear(args) && HasLibraryScales(args) &&
         (addend == nullptr || HasEpilogueBias(args)) &&
         Multiply(context,
                  {CUDA_R_8F_E4M3, CudaType(args.dtype), 1, args.m, args.n, args.k, args.a, args.b,
                   args.out, addend, &args.epilogue.alpha, &kZero, args.a.scales.data,
                   args.b.scales.data, args.a.scales.line_stride != 0});
}

}  // namespace infini::ops::gpu
