#pragma once

// Products through cuBLASLt.

#include <cublasLt.h>

#include <cstdint>
#include <optional>

#include "gpu/base/device.h"
#include "primitives/product/matrix_view.h"

namespace infini::ops::gpu {

// `out = alpha * a @ b + beta * out + bias`, with the shapes of `Product`.
struct LtProblem {
  cudaDataType input_type;
  cudaDataType output_type;  // Sums, `alpha` and `beta` are int32 if this is, else fp32.
  std::int64_t batch, m, n, k;
  MatrixView a, b, out;
  const void* bias;  // `n` contiguous elements, or null.
  const void* alpha;
  const void* beta;
  // For fp8, on the device: null, or one for each factor, or one for each of its lines.
  const float* scale_a = nullptr;
  const float* scale_b = nullptr;
  bool has_line_scales = false;
};

// An algorithm for one problem. Making it is cheap, since cuBLASLt keeps its choices in a bounded
// cache of its own; it shares nothing with other threads.
class LtPlan {
 public:
  static constexpr std::uint64_t kMaxWorkspaceBytes = 32 << 20;  // What NVIDIA advises for Hopper.

  // Nothing if the library is absent, or has no kernel for these strides.
  static std::optional<LtPlan> Make(const Context& context, const LtProblem& problem);

  std::size_t workspace_bytes() const { return choice_.workspaceSize; }

  // False, with nothing written, if the library refuses the pointers after all.
  [[nodiscard]] bool Run(const Context& context, void* workspace);

 private:
  explicit LtPlan(const LtProblem& problem) : problem_(problem) {}

  LtProblem problem_;
  cublasLtMatmulDescOpaque_t operation_;
  cublasLtMatrixLayoutOpaque_t a_, b_, out_;
  cublasLtMatmulHeuristicResult_t choice_;
};

}  // namespace infini::ops::gpu
