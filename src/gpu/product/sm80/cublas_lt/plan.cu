// cuBLASLt is column-major, so it is given the transposed problem: `out.T = b.T @ a.T`.

#include "gpu/product/sm80/cublas_lt/plan.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "gpu/base/per_device.h"
#include "gpu/base/sm80/nvtx.h"
#include "gpu/product/sm80/cublas_lt/library.h"

namespace infini::ops::gpu {
namespace {

void Check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    Fail(Error::Kind::kBackend, "cuBLASLt failed: ", Lt().GetStatusString(status));
  }
}

cublasLtHandle_t HandleOf(const Context& context) {
  static PerDevice<cublasLtHandle_t> handles;
  return handles.Get(context.device.index(), [] {
    cublasLtHandle_t handle = nullptr;
    Check(Lt().Create(&handle));
    return handle;
  });
}

template <typename T>
void Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, const T& value) {
  Check(Lt().MatmulDescSetAttribute(operation, name, &value, sizeof(value)));
}

template <typename T>
void Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, const T& value) {
  Check(Lt().MatrixLayoutSetAttribute(layout, name, &value, sizeof(value)));
}

template <typename T>
void Set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
         const T& value) {
  Check(Lt().MatmulPreferenceSetAttribute(preference, name, &value, sizeof(value)));
}

// Describes the transpose of `view`. Gives what must be done to the stored matrix to get it, or
// nothing if neither the rows nor the columns are contiguous and apart.
std::optional<cublasOperation_t> Describe(cublasLtMatrixLayoutOpaque_t& layout, cudaDataType type,
                                          const MatrixView& view, std::int64_t batch,
                                          std::int64_t rows, std::int64_t columns) {
  const bool is_row_major = view.column_stride == 1 && view.row_stride >= columns;
  if (!is_row_major) {
    if (view.row_stride != 1 || view.column_stride < rows) return std::nullopt;
    std::swap(rows, columns);
  }
  const std::int64_t leading = is_row_major ? view.row_stride : view.column_stride;
  if (std::max({batch, rows, leading}) > INT32_MAX || view.group_stride < 0) return std::nullopt;
  Check(Lt().MatrixLayoutInit_internal(&layout, sizeof(layout), type, columns, rows, leading));
  if (batch > 1) {
    Set(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batch));
    Set(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, view.group_stride);
  }
  return is_row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
}

// False if the library is too old to scale each row and column.
bool SetLineScales([[maybe_unused]] cublasLtMatmulDesc_t operation) {
#if CUBLAS_VER_MAJOR * 100 + CUBLAS_VER_MINOR >= 1209
  if (Lt().GetVersion() >= 120900) {
    const std::int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    Set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
    Set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
    return true;
  }
#endif
  return false;
}

int BytesOf(cudaDataType type) {
  if (type == CUDA_R_8I || type == CUDA_R_8F_E4M3) return 1;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 4;
}

// Of the start of every matrix in the batch, in bytes, up to 256.
std::uint32_t Alignment(const MatrixView& view, cudaDataType type) {
  const auto bits = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(view.data) |
                                               view.group_stride * BytesOf(type) | 256);
  return bits & -bits;
}

// Leaves out the gaps between rows, so that a read of one is still reported.
void MarkOutput(const Context& context, const LtProblem& p) {
  const std::int64_t rows = p.out.row_stride == p.n ? p.m : 1;
  const std::int64_t matrices = rows == p.m && p.out.group_stride == p.m * p.n ? p.batch : 1;
  const int bytes = BytesOf(p.output_type);
  for (std::int64_t matrix = 0; matrix < p.batch; matrix += matrices) {
    for (std::int64_t row = 0; row < p.m; row += rows) {
      const std::int64_t first = matrix * p.out.group_stride + row * p.out.row_stride;
      MarkInitialized(context, static_cast<const char*>(p.out.data) + first * bytes,
                      matrices * rows * p.n * bytes);
    }
  }
}

}  // namespace

std::optional<LtPlan> LtPlan::Make(const Context& context, const LtProblem& p) {
  const RelaxedCapture relaxed;  // The library allocates when it starts.
  if (p.k == 0 || !HasCublasLt()) return std::nullopt;
  LtPlan plan(p);
  const auto a_operation = Describe(plan.a_, p.input_type, p.a, p.batch, p.m, p.k);
  const auto b_operation = Describe(plan.b_, p.input_type, p.b, p.batch, p.k, p.n);
  if (!a_operation || !b_operation ||
      Describe(plan.out_, p.output_type, p.out, p.batch, p.m, p.n) != CUBLAS_OP_N) {
    return std::nullopt;
  }

  // `CUBLAS_COMPUTE_32F` keeps all of an fp32 operand's bits, unlike TF32.
  const bool is_integer = p.output_type == CUDA_R_32I;
  Check(Lt().MatmulDescInit_internal(&plan.operation_, sizeof(plan.operation_),
                                     is_integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                     is_integer ? CUDA_R_32I : CUDA_R_32F));
  Set(&plan.operation_, CUBLASLT_MATMUL_DESC_TRANSA, *b_operation);
  Set(&plan.operation_, CUBLASLT_MATMUL_DESC_TRANSB, *a_operation);
  if (p.bias != nullptr) {
    Set(&plan.operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    Set(&plan.operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  }
  // `CUBLASLT_MATMUL_DESC_FAST_ACCUM` stays off, so fp8's partial sums move to fp32.
  if (p.scale_a != nullptr) {
    Set(&plan.operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.scale_b);
    Set(&plan.operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.scale_a);
  }
  if (p.has_line_scales && !SetLineScales(&plan.operation_)) return std::nullopt;

  cublasLtMatmulPreferenceOpaque_t preference;
  Check(Lt().MatmulPreferenceInit_internal(&preference, sizeof(preference)));
  Set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
  // The other schemes round partial sums to the output's type.
  Set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  Set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, Alignment(p.b, p.input_type));
  Set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, Alignment(p.a, p.input_type));
  Set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, Alignment(p.out, p.output_type));
  Set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, Alignment(p.out, p.output_type));

  int found = 0;
  const cublasStatus_t status =
      Lt().MatmulAlgoGetHeuristic(HandleOf(context), &plan.operation_, &plan.b_, &plan.a_,
                                  &plan.out_, &plan.out_, &preference, 1, &plan.choice_, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
  return plan;
}

bool LtPlan::Run(const Context& context, void* workspace) {
  if (context.check_only) return true;  // See `Rehearse`.
  const LtProblem& p = problem_;
  if (HasNvtxTool()) MarkOutput(context, p);
  if (workspace_bytes() > 0) MarkInitialized(context, workspace, workspace_bytes());
  const cublasStatus_t status = Lt().Matmul(
      HandleOf(context), &operation_, p.alpha, p.b.data, &b_, p.a.data, &a_, p.beta, p.out.data,
      &out_, p.out.data, &out_, &choice_.algo, workspace, workspace_bytes(), StreamOf(context));
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  Check(status);
  return true;
}

}  // namespace infini::ops::gpu
