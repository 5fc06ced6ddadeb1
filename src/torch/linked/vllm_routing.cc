// Slot 16 of the native expert operators: vLLM's kernels.

#include "primitives/experts/operators.h"
#include "torch/linked/provider_call.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

constexpr char kTopkSoftmax[] = "_moe_C::topk_softmax";
constexpr char kTopkSigmoid[] = "_moe_C::topk_sigmoid";
constexpr char kGroupedTopk[] = "_moe_C::grouped_topk";
constexpr char kMoeSum[] = "_moe_C::moe_sum";
constexpr char kMoeAlignBlockSize[] = "_moe_C::moe_align_block_size";

// vLLM reads these in one dtype, whichever they have.
c10::IValue ReadAs(const std::optional<Tensor>& tensor, c10::ScalarType dtype) {
  if (!tensor) return {};
  return Borrow(*tensor).to(dtype).contiguous();
}

bool IsInt32(const Tensor& tensor) { return tensor.dtype() == DataType::kInt32; }

bool VllmTopkSoftmax(const Context& /*context*/, const TopkSoftmax::Args& args) {
  if (!IsInt32(args.token_expert_indices)) return false;
  // Old versions have no `renormalize` here; `topk_sigmoid` has had it from the start.
  ProviderCall(kTopkSoftmax)
      .Write("topk_weights", args.topk_weights)
      .Write("topk_indices", args.topk_indices)
      .Write("token_expert_indices", args.token_expert_indices)
      .Read("gating_output", args.gating_output)
      .Set("renormalize", args.renormalize, !args.renormalize)
      .Set("bias", ReadAs(args.bias, c10::kFloat))
      .Read("is_padding", args.is_padding)
      .Run();
  return true;
}

bool VllmTopkSigmoid(const Context& /*context*/, const TopkSigmoid::Args& args) {
  if (!IsInt32(args.token_expert_indices)) return false;
  ProviderCall(kTopkSigmoid)
      .Write("topk_weights", args.topk_weights)
      .Write("topk_indices", args.topk_ids)
      .Write("token_expert_indices", args.token_expert_indices)
      .Read("gating_output", args.gating_output)
      .Set("renormalize", args.renormalize)
      .Set("bias", ReadAs(args.e_score_correction_bias, c10::kFloat))
      .Set("routed_scaling_factor", args.routed_scaling_factor, args.routed_scaling_factor == 1)
      .Read("is_padding", args.is_padding)
      .Run();
  return true;
}

bool VllmGroupedTopk(const Context& /*context*/, const GroupedTopk::Args& args) {
  const torch::jit::Stack results = ProviderCall(kGroupedTopk)
                                        .Read("scores", args.scores)
                                        .Set("n_group", args.num_expert_group)
                                        .Set("topk_group", args.topk_group)
                                        .Set("topk", args.topk)
                                        .Set("renormalize", args.renormalize)
                                        .Set("routed_scaling_factor", args.routed_scaling_factor)
                                        .Read("bias", args.bias)
                                        .Set("scoring_func", args.scoring_func)
                                        .Run();
  Store(results.at(0).toTensor(), args.topk_values);
  Store(results.at(1).toTensor(), args.topk_indices);
  return true;
}

bool VllmMoeSum(const Context& /*context*/, const MoeSum::Args& args) {
  ProviderCall(kMoeSum)
      .Read("input", args.input)
      .Write("output", args.output)
      .Read("topk_ids", args.topk_ids)
      .Set("expert_map", ReadAs(args.expert_map, c10::kInt))
      .Run();
  return true;
}

bool VllmMoeAlignBlockSize(const Context& /*context*/, const MoeAlignBlockSize::Args& args) {
  if (!IsInt32(args.sorted_token_ids) || !IsInt32(args.experts_ids) ||
      !IsInt32(args.num_tokens_post_pad)) {
    return false;
  }
  ProviderCall(kMoeAlignBlockSize)
      .Read("topk_ids", args.topk_ids)
      .Set("num_experts", args.num_experts)
      .Set("block_size", args.block_size)
      .Write("sorted_token_ids", args.sorted_token_ids)
      .Write("experts_ids", args.experts_ids)
      .Write("num_tokens_post_pad", args.num_tokens_post_pad)
      .Set("maybe_expert_map", ReadAs(args.expert_map, c10::kInt))
      .Run();
  return true;
}

template <const char* kProvider>
bool IsLoaded(Device::Type platform) {
  return HasTorchKernel(kProvider, platform);
}

template <typename Op, auto kKernel, const char* kProvider>
bool Link(Features supported) noexcept {
  return AddKernel<Op, kKernel, IsLoaded<kProvider>>(kLinkedSlot, kProvider, supported);
}

using Routing = ExpertRouting::Feature;
constexpr Features kRouting(kFloats, experts::kIdTypes, Routing::kRenormalize, Routing::kBias);

[[maybe_unused]] const bool kRoutingLinked[] = {
    Link<TopkSoftmax, VllmTopkSoftmax, kTopkSoftmax>(
        Features(kRouting, Routing::kSoftmax, Routing::kSources, Routing::kPadding)),
    Link<TopkSigmoid, VllmTopkSigmoid, kTopkSigmoid>(Features(
        kRouting, Routing::kSigmoid, Routing::kSources, Routing::kPadding, Routing::kFactor)),
    Link<GroupedTopk, VllmGroupedTopk, kGroupedTopk>(Features(
        kRouting, Routing::kSigmoid, Routing::kFactor, Routing::kGroups, Routing::kSkipsNonFinite)),
    Link<MoeSum, VllmMoeSum, kMoeSum>(Features(kFloats, experts::kIdTypes, ExpertSum::Feature::kIds,
                                               ExpertSum::Feature::kExpertMap)),
    Link<MoeAlignBlockSize, VllmMoeAlignBlockSize, kMoeAlignBlockSize>(
        Features(experts::kIdTypes, ExpertAlignment::Feature::kExpertMap)),
};

}  // namespace
}  // namespace infini::ops::torch_backend
