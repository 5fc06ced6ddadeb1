#include "core/define.h"
#include "infini/ops/causal_conv1d.h"
#include "infini/ops/gated_delta_rule.h"
#include "primitives/recurrent/causal_conv.h"
#include "primitives/recurrent/delta_rule.h"

namespace infini::ops {
namespace {

// The four tensors that describe the sequences of `tokens` and their `states`.
template <typename Args>
void CheckBatch(const Args& args, const Named& tokens, const Named& states,
                std::size_t state_indices_rank) {
  if (args.cu_seqlens) {
    RequireIndices("cu_seqlens", *args.cu_seqlens);
    RequireRank("cu_seqlens", *args.cu_seqlens, 1);
    Require(args.cu_seqlens->size(0) > 0, "cu_seqlens must have at least one element, got ",
            *args.cu_seqlens);
  }
  const Named source = args.cu_seqlens ? Named{"cu_seqlens", *args.cu_seqlens} : tokens;
  const std::size_t count = source.tensor.size(0) - (args.cu_seqlens ? 1 : 0);
  if (args.state_indices) {
    RequireIndices("state_indices", *args.state_indices);
    RequireRank("state_indices", *args.state_indices, state_indices_rank);
    Tensor::Shape shape = args.state_indices->shape();
    shape[0] = count;
    RequireShape("state_indices", *args.state_indices, shape, source.name, source.tensor);
  } else {
    Require(count <= states.tensor.size(0), "without state_indices, ", states.name,
            " must have a state for each of ", count, " sequences, got ", states.tensor);
  }
  if (args.has_initial_state) {
    RequireDataType("has_initial_state", *args.has_initial_state, {DataType::kBool});
    RequireShape("has_initial_state", *args.has_initial_state, {count}, source.name, source.tensor);
  }
  if (args.num_accepted_tokens) {
    RequireIndices("num_accepted_tokens", *args.num_accepted_tokens);
    RequireShape("num_accepted_tokens", *args.num_accepted_tokens, {count}, source.name,
                 source.tensor);
  }
}

void CheckHeads(std::string_view name, const Tensor& heads) {
  RequireRank(name, heads, 3);
  Require(Dim(heads, 2) <= recurrent::kMaxHeadDim, "a head of ", name, " must have at most ",
          recurrent::kMaxHeadDim, " elements, got ", heads);
}

void CheckGates(const GatedDeltaRule::Args& args) {
  const auto check = [&](std::string_view name, const Tensor& gate, const Tensor::Shape& shape) {
    RequireFloat(name, gate);
    RequireShape(name, gate, shape, "v", args.v);
  };
  const std::size_t tokens = args.v.size(0), heads = args.v.size(1);
  check("g", args.g, {tokens, heads});
  check("beta", args.beta, {tokens, heads});
  Require(args.A_log.has_value() == args.dt_bias.has_value(),
          "A_log and dt_bias must be given together, got only ", args.A_log ? "A_log" : "dt_bias");
  if (!args.A_log) return;
  check("A_log", *args.A_log, {heads});
  check("dt_bias", *args.dt_bias, {heads});
}

}  // namespace

void CausalConv1d::Check(const Args& args) {
  RequireFloat("x", args.x);
  RequireRank("x", args.x, 2);
  RequireAlike("out", args.out, "x", args.x);
  const std::size_t channels = args.x.size(1);

  RequireSameDataType("weight", args.weight, "x", args.x);
  RequireRank("weight", args.weight, 2);
  const std::size_t width = args.weight.size(1);
  RequireShape("weight", args.weight, {channels, width}, "x", args.x);
  Require(width >= 2 && width <= recurrent::kMaxConvWidth, "weight must have 2 to ",
          recurrent::kMaxConvWidth, " columns, got ", args.weight);
  if (args.bias) {
    RequireSameDataType("bias", *args.bias, "x", args.x);
    RequireShape("bias", *args.bias, {channels}, "x", args.x);
  }
  Require(args.activation == "silu" || args.activation == "none",
          "activation must be \"silu\" or \"none\", got \"", args.activation, "\"");

  const Tensor& state = args.conv_state;
  RequireSameDataType("conv_state", state, "x", args.x);
  RequireRank("conv_state", state, 3);
  RequireShape("conv_state", state, {state.size(0), channels, state.size(2)}, "x", args.x);
  Require(state.size(2) >= width - 1, "conv_state must have at least ", width - 1,
          " columns to match weight ", args.weight.shape(), ", got ", state);
  CheckBatch(args, {"x", args.x}, {"conv_state", state}, 1);
}

void GatedDeltaRule::Check(const Args& args) {
  const Tensor &q = args.q, &v = args.v, &state = args.state;
  RequireFloat("q", q);
  CheckHeads("q", q);
  RequireAlike("k", args.k, "q", q);
  RequireSameDataType("v", v, "q", q);
  CheckHeads("v", v);
  RequireShape("v", v, {q.size(0), v.size(1), v.size(2)}, "q", q);
  Require(q.size(1) > 0 ? v.size(1) % q.size(1) == 0 : v.size(1) == 0,
          "the heads of v must be a multiple of those of q, got ", v.size(1), " and ", q.size(1));
  RequireAlike("out", args.out, "v", v);
  CheckGates(args);
  Require(args.max_seqlen >= 0, "max_seqlen must not be negative, got ", args.max_seqlen);

  Require(state.dtype() == DataType::kFloat32 || state.dtype() == q.dtype(),
          "state must be float32 or have the dtype of q, ", q.dtype(), ", got ", state.dtype());
  RequireRank("state", state, 4);
  RequireShape("state", state, {state.size(0), v.size(1), v.size(2), q.size(2)});
  const bool is_speculating = args.num_accepted_tokens.has_value();
  Require(!is_speculating || args.state_indices.has_value(),
          "num_accepted_tokens needs state_indices of shape [sequences, tokens of each], got None");
  CheckBatch(args, {"q", q}, {"state", state}, is_speculating ? 2 : 1);
  if (!is_speculating) return;
  Require(args.state_indices->size(1) > 0, "state_indices must have at least one column, got ",
          *args.state_indices);
}

INFINI_OPS_DEFINE(CausalConv1d);
INFINI_OPS_DEFINE(GatedDeltaRule);

}  // namespace infini::ops
