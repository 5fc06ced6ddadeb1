#include "infini/ops/gemm.h"

#include "primitives/product/gemm_features.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

bool TorchGemm(const Context& /*context*/, const Gemm::Args& args) {
  const at::Tensor y = Borrow(args.y);
  const std::int64_t batch = y.dim() == 3 ? y.size(0) : 1;
  const auto batched = [&](const at::Tensor& matrix, bool is_transposed) {
    return (is_transposed ? matrix.mT() : matrix).expand({batch, -1, -1});
  };
  const at::Tensor a = batched(Borrow(args.a), args.trans_a);
  const at::Tensor b = batched(Borrow(args.b), args.trans_b);
  const at::Tensor result = y.dim() == 3 ? y : y.unsqueeze(0);
  // With a `beta` of 0, torch does not read what the result held.
  const bool adds = args.c && args.beta != 0;
  if (adds) result.copy_(Borrow(*args.c));
  result.baddbmm_(a, b, adds ? args.beta : 0.0, args.alpha);
  Store(y, args.y);
  return true;
}

[[maybe_unused]] const bool kGemmAdded =
    AddKernel<Gemm, TorchGemm>(kHandWrittenGemmSlot, "TorchGemm", kFloats);

}  // namespace
}  // namespace infini::ops::torch_backend
