#include "infini/ops/fused_experts.h"

#include <utility>

#include "core/define.h"
#include "core/dispatch.h"
#include "ops/product/operands.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops {
namespace {

using Args = FusedExperts::Args;

// The arguments that describe `w1` or `w2`, which is `[E, rows, columns]` once unpacked.
struct Weights {
  std::string_view name;
  const char* format_name;
  const Tensor& values;
  const std::optional<Tensor>& bias;
  const std::optional<Tensor>& scale;
  std::string_view format;
  std::int64_t rows;
  std::int64_t columns;
};

Weights GateUpWeights(const Args& args) {
  return {.name = "w1",
          .format_name = "w1_format",
          .values = args.w1,
          .bias = args.w1_bias,
          .scale = args.w1_scale,
          .format = args.w1_format,
          .rows = Dim(args.w1, 1),
          .columns = Dim(args.hidden_states, 1)};
}

Weights DownWeights(const Args& args) {
  return {.name = "w2",
          .format_name = "w2_format",
          .values = args.w2,
          .bias = args.w2_bias,
          .scale = args.w2_scale,
          .format = args.w2_format,
          .rows = Dim(args.hidden_states, 1),
          .columns = Dim(args.w1, 1) / 2};
}

void CheckChoices(const Args& args) {
  const Tensor& ids = args.topk_ids;
  experts::RequireIds("topk_ids", ids);
  RequireRank("topk_ids", ids, 2);
  RequireShape("topk_ids", ids, {args.hidden_states.size(0), ids.size(1)}, "hidden_states",
               args.hidden_states);
  Require(Dim(ids, 1) <= experts::kMaxExperts, "topk_ids must have at most ", experts::kMaxExperts,
          " columns, got ", ids.shape());
  RequireDataType("topk_weights", args.topk_weights, {DataType::kFloat32});
  RequireShape("topk_weights", args.topk_weights, ids.shape(), "topk_ids", ids);
  if (!args.expert_map) return;
  RequireIndices("expert_map", *args.expert_map);
  RequireRank("expert_map", *args.expert_map, 1);
}

void CheckScale(const Weights& weights) {
  const Tensor& scale = *weights.scale;
  const std::int64_t count = Dim(weights.values, 0);
  const auto row_blocks = CeilDiv<std::int64_t>(weights.rows, FactorScales::kBlock);
  const auto column_blocks = CeilDiv<std::int64_t>(weights.columns, FactorScales::kBlock);
  if (scale.dtype() != DataType::kFloat32) {
    Fail(Error::Kind::kArgumentType, weights.name, "_scale must have dtype float32, got ",
         scale.dtype());
  }
  Require(scale.ndim() == 3 && Dim(scale, 0) == count &&
              (IsOneOr(Dim(scale, 1), weights.rows) || Dim(scale, 1) == row_blocks) &&
              IsOneOr(Dim(scale, 2), column_blocks),
          weights.name, "_scale must have shape [", count, ", 1 or ", weights.rows, " or ",
          row_blocks, ", 1 or ", column_blocks, "], got ", scale.shape());
}

void CheckBias(const Weights& weights, DataType dtype) {
  const Tensor& bias = *weights.bias;
  if (bias.dtype() != dtype && bias.dtype() != DataType::kFloat32) {
    Fail(Error::Kind::kArgumentType, weights.name, "_bias must have dtype float32, or ", dtype,
         " to match hidden_states, got ", bias.dtype());
  }
  const std::int64_t count = Dim(weights.values, 0);
  Require(bias.ndim() == 2 && Dim(bias, 0) == count && Dim(bias, 1) == weights.rows, weights.name,
          "_bias must have shape [", count, ", ", weights.rows, "], got ", bias.shape());
}

void CheckWeights(const Weights& weights, const Args& args) {
  const Tensor& values = weights.values;
  const DataType dtype = args.hidden_states.dtype();
  const bool is_packed = !weights.format.empty();
  const bool is_fp8 = values.dtype() == DataType::kFloat8E4M3;
  if (!is_packed && !is_fp8 && values.dtype() != dtype) {
    Fail(Error::Kind::kArgumentType, weights.name, " must have dtype ", dtype,
         " to match hidden_states, or ", DataType::kFloat8E4M3, ", or be packed in a ",
         weights.format_name, ", got ", values.dtype());
  }
  const std::int64_t count = Dim(args.w1, 0);
  Require(Dim(values, 0) == count && Dim(values, 1) == weights.rows &&
              (is_packed || Dim(values, 2) == weights.columns),
          weights.name, " must have shape [", count, ", ", weights.rows, ", ",
          is_packed ? Piece("row_size") : Piece(weights.columns), "] to match hidden_states ",
          args.hidden_states.shape(), " and ", count, " experts of inner size ",
          Dim(args.w1, 1) / 2, ", got ", values.shape());
  if (is_packed) {
    NameErrors(weights.format_name,
               [&] { PackedMatricesOf(values, weights.format, weights.columns, weights.name); });
  }
  Require(weights.scale.has_value() == is_fp8, weights.name, "_scale must be ",
          is_fp8 ? "given" : "None", " to match ", weights.name, " ", values);
  if (weights.scale) CheckScale(weights);
  if (weights.bias) CheckBias(weights, dtype);
}

experts::Projection ProjectionOf(const Weights& weights, const Args& args) {
  const Tensor& values = weights.values;
  experts::Projection product;
  product.n = weights.rows;
  product.k = weights.columns;
  product.dtype = product.a.dtype = args.out.dtype();
  product.groups.count = Dim(values, 0);
  product.groups.is_ragged = true;
  product.epilogue = BiasEpilogue(weights.bias);
  product.epilogue.has_float32_addend = weights.bias && weights.bias->dtype() != product.dtype;
  product.b = FactorOf(values);
  std::swap(product.b.row_stride, product.b.column_stride);
  if (!weights.format.empty()) {
    product.b.row_stride = product.b.column_stride = 0;
    product.b.format = FormatNamed(weights.format, product.n, product.k, values.device().type());
    product.may_quantize_input = args.quantize_input;
  }
  if (const std::optional<Tensor>& scale = weights.scale) {
    product.a.dtype = values.dtype();
    product.b.scales = {.data = DataAs<const float>(*scale),
                        .group_stride = UsedStride(*scale, 0),
                        .line_stride = UsedStride(*scale, 1),
                        .depth_stride = UsedStride(*scale, 2),
                        .has_line_blocks = Dim(*scale, 1) != weights.rows};
    if (Dim(*scale, 2) > 1) product.row_granularity = Granularity::kGroup;
  }
  return product;
}

experts::Choices ChoicesOf(const Args& args) {
  return {.ids = experts::Table(args.topk_ids),
          .weights = experts::Table(args.topk_weights),
          .expert_map = experts::Table(args.expert_map),
          .num_ids = Dim(args.expert_map ? *args.expert_map : args.w1, 0),
          .num_experts = static_cast<int>(args.w1.size(0)),
          .top_k = static_cast<int>(args.topk_ids.size(1))};
}

// Where `top_k` is 0.
ExpertSum::Args EmptySumInto(const Tensor& out) {
  return {.input = nullptr,
          .output = out.data(),
          .dtype = out.dtype(),
          .num_tokens = Dim(out, 0),
          .top_k = 0,
          .width = Dim(out, 1),
          .input_strides = {},
          .output_strides = {out.stride(0), out.stride(1)}};
}

}  // namespace

void FusedExperts::Check(const Args& args) {
  RequireFloat("hidden_states", args.hidden_states);
  RequireRank("hidden_states", args.hidden_states, 2);
  RequireAlike("out", args.out, "hidden_states", args.hidden_states);
  CheckChoices(args);
  GateNamed(args.activation, args.activation_params);
  RequireRank("w1", args.w1, 3);
  RequireRank("w2", args.w2, 3);
  Require(Dim(args.w1, 0) > 0 && Dim(args.w1, 0) <= experts::kMaxExperts, "w1 must have 1 to ",
          experts::kMaxExperts, " experts, got ", args.w1.shape());
  Require(Dim(args.w1, 1) % 2 == 0, "w1 must have an even number of rows, got ", args.w1.shape());
  CheckWeights(GateUpWeights(args), args);
  CheckWeights(DownWeights(args), args);
}

void FusedExperts::Lower(const Context& context, const Args& args) {
  if (args.out.numel() == 0) return;
  if (args.topk_ids.numel() == 0) return Run<ExpertSum>(context, EmptySumInto(args.out));
  ExpertLayer::Args layer{.num_tokens = Dim(args.out, 0),
                          .input = ViewOf(args.hidden_states),
                          .out = ViewOf(args.out),
                          .choices = ChoicesOf(args),
                          .gate_up = ProjectionOf(GateUpWeights(args), args),
                          .down = ProjectionOf(DownWeights(args), args)};
  layer.gate_up.epilogue.is_gated = true;
  layer.gate_up.epilogue.gate = GateNamed(args.activation, args.activation_params);
  Run<ExpertLayer>(context, layer);
}

INFINI_OPS_DEFINE(FusedExperts, ExpertLayer, ExpertSum);

}  // namespace infini::ops
