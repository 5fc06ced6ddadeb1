#include "infini/ops/scaled_dot_product_attention.h"

#include <algorithm>
#include <array>

#include "core/define.h"
#include "core/strided.h"
#include "ops/attention/lowering.h"

namespace infini::ops {
namespace {

using Sdpa = ScaledDotProductAttention;

constexpr std::size_t kTorchSlot = 1;

// The operands at one rank, `[batch..., head, token, dim]`, with broadcasting spelled out in their
// strides. Without a mask, `out` stands in for it.
enum Role : std::uint8_t { kQuery, kKey, kValue, kOut, kMask, kRoles };
using Operands = std::array<Tensor, kRoles>;

Tensor::Size HeadsOf(const Tensor& tensor) { return tensor.ndim() > 2 ? tensor.size(-3) : 1; }

Tensor Broadcast(const char* name, const Tensor& tensor, Tensor::Shape shape, Tensor::Size heads,
                 Tensor::Size tokens, Tensor::Size dims) {
  shape.resize(shape.size() - 3);
  for (const Tensor::Size size : {heads, tokens, dims}) shape.push_back(size);
  const std::optional<Tensor> view = BroadcastTo(tensor, shape);
  if (!view) Fail(Error::Kind::kArgument, name, " must broadcast to ", shape, ", got ", tensor);
  return *view;
}

Operands BroadcastOperands(const Sdpa::Args& args) {
  const Tensor &query = args.query, &key = args.key, &value = args.value;
  RequireFloat("query", query);
  RequireRankAtLeast("query", query, 2);
  RequireRankAtLeast("key", key, 2);
  RequireRankAtLeast("value", value, 2);
  RequireSameDataType("key", key, "query", query);
  RequireShape("out", args.out, Sdpa::OutputShape(query, key, value), "query", query);
  Require(key.size(-1) == query.size(-1), "key must have the head size of query ", query.shape(),
          ", got ", key.shape());
  Require(value.size(-2) == key.size(-2), "value must have as many tokens as key ", key.shape(),
          ", got ", value.shape());

  Tensor out = args.out;
  while (out.ndim() < 4) out = Unsqueeze(out, 0);
  const Tensor::Shape& shape = out.shape();
  const Tensor::Size heads = out.size(-3), queries = out.size(-2), keys = key.size(-2);
  const Tensor::Size kv_heads = HeadsOf(key) == 1 ? HeadsOf(value) : HeadsOf(key);
  Require(args.enable_gqa || kv_heads == heads || kv_heads == 1, "key and value must have the ",
          heads, " heads of query unless enable_gqa is set, got ", kv_heads);
  if (args.attn_mask) {
    RequireDataType("attn_mask", *args.attn_mask,
                    {DataType::kBool, DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32});
  }
  return {
      Broadcast("query", query, shape, heads, queries, query.size(-1)),
      Broadcast("key", key, shape, kv_heads, keys, key.size(-1)),
      Broadcast("value", value, shape, kv_heads, keys, value.size(-1)), out,
      args.attn_mask ? Broadcast("attn_mask", *args.attn_mask, shape, heads, queries, keys) : out};
}

// The last three dimensions, as a batch of one.
Tensor FirstSequence(const Tensor& tensor) {
  return {tensor.address(),
          {Tensor::Size{1}, tensor.size(-3), tensor.size(-2), tensor.size(-1)},
          tensor.dtype(),
          tensor.device(),
          {Tensor::Stride{0}, tensor.stride(-3), tensor.stride(-2), tensor.stride(-1)}};
}

Attention::Args DescribeFirstSequence(const Sdpa::Args& args, const Operands& operands) {
  using attention::kHeadsThenTokens;
  Attention::Args lowered = attention::Describe(
      {"query", FirstSequence(operands[kQuery])}, {"key", FirstSequence(operands[kKey])},
      {"value", FirstSequence(operands[kValue])}, {"out", FirstSequence(operands[kOut])},
      kHeadsThenTokens, kHeadsThenTokens, args.scale);
  lowered.top_left = true;
  attention::SetWindow(lowered, args.is_causal, -1, -1);
  if (args.attn_mask && args.attn_mask->numel() > 0) {
    lowered.mask = attention::OperandOf(FirstSequence(operands[kMask]), kHeadsThenTokens);
    lowered.mask_dtype = args.attn_mask->dtype();
  }
  return lowered;
}

}  // namespace

Tensor::Shape Sdpa::OutputShape(const Tensor& query, const Tensor& key, const Tensor& value) {
  Tensor::Shape shape = query.shape();
  if (shape.size() < 2 || value.ndim() < 2) return shape;
  for (const Tensor* other : {&key, &value}) {
    while (shape.size() < other->ndim()) shape.insert(shape.begin(), 1);
    for (std::size_t back = 3; back <= other->ndim(); ++back) {
      Tensor::Size& size = shape[shape.size() - back];
      if (size == 1) size = other->shape()[other->ndim() - back];
    }
  }
  shape.back() = value.size(-1);
  return shape;
}

void Sdpa::Check(const Args& args) {
  Require(args.dropout_p >= 0 && args.dropout_p <= 1, "dropout_p must be in [0, 1], got ",
          args.dropout_p);
  DescribeFirstSequence(args, BroadcastOperands(args));
}

void Sdpa::Lower(const Context& context, const Args& args) {
  if (args.dropout_p > 0) {
    Context in_torch = context;
    in_torch.slot = kTorchSlot;
    return Run<Sdpa>(in_torch, args);
  }
  if (args.out.numel() == 0) return;
  const Operands operands = BroadcastOperands(args);
  const Attention::Args first = DescribeFirstSequence(args, operands);

  // Batch dimensions nearly always merge into one. If not, kernels take the longest that remains.
  const StridedSpace<kRoles> space(
      {&operands[kQuery], &operands[kKey], &operands[kValue], &operands[kOut], &operands[kMask]},
      operands[kOut].ndim() - 3);
  const auto* batch =
      std::max_element(space.dimensions, space.dimensions + space.rank,
                       [](const auto& a, const auto& b) { return a.size < b.size; });
  std::int64_t inner = 1;
  for (const auto* dimension = space.dimensions; dimension != batch; ++dimension) {
    inner *= dimension->size;
  }

  for (std::int64_t call = 0; call < space.count / batch->size; ++call) {
    const Offsets<kRoles> offsets = space[call / inner * inner * batch->size + call % inner];
    Attention::Args lowered = first;
    lowered.batch = lowered.kv_entries = batch->size;
    attention::Operand* const targets[] = {&lowered.q, &lowered.k, &lowered.v, &lowered.out,
                                           &lowered.mask};
    for (int role = 0; role < kRoles; ++role) {
      if (targets[role]->data == nullptr) continue;
      const auto element_size = static_cast<std::int64_t>(operands[role].element_size());
      targets[role]->data = DataAs<char>(operands[role]) + offsets[role] * element_size;
      targets[role]->entry_stride = batch->strides[role];
    }
    Run<Attention>(context, lowered);
  }
}

INFINI_OPS_DEFINE(ScaledDotProductAttention, Attention);

}  // namespace infini::ops
