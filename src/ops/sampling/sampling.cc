#include "primitives/sampling/sampling.h"

#include <random>
#include <utility>

#include "core/define.h"
#include "infini/ops/random_sample_infinilm.h"
#include "infini/ops/top_k_top_p_sample_infinilm.h"
#include "infini/ops/top_k_top_p_sampler.h"
#include "infini/ops/top_k_top_p_sampling_from_logits.h"

namespace infini::ops {
namespace {

using sampling::Column;
using sampling::Fraction;

// Checks all of `logits` but its rank; `out` has been checked.
Sampling::Args Describe(const Tensor& logits, const Tensor& out) {
  RequireAnyFloat("logits", logits);
  const bool has_rows = logits.ndim() == 2;
  const std::int64_t vocabulary = Dim(logits, -1);
  Require((vocabulary > 0 || out.numel() == 0) && vocabulary <= sampling::kMaxVocabulary,
          "logits must have 1 to ", sampling::kMaxVocabulary, " tokens in a row, got shape ",
          logits.shape());
  return {.logits = logits.data(),
          .dtype = logits.dtype(),
          .logit_rows = has_rows ? Dim(logits, 0) : 1,
          .vocabulary = vocabulary,
          .row_stride = has_rows ? logits.stride(0) : 0,
          .token_stride = logits.stride(-1),
          .out = out.data(),
          .out_dtype = out.dtype(),
          .batch = static_cast<std::int64_t>(out.numel()),
          .out_stride = has_rows ? out.stride(0) : 0};
}

Sampling::Args DescribeBatch(const Tensor& logits, const Tensor& out) {
  RequireRank("logits", logits, 2);
  RequireShape("out", out, {logits.size(0)}, "logits", logits);
  RequireIndices("out", out);
  return Describe(logits, out);
}

Column ColumnOf(std::string_view name, const Tensor& tensor, std::int64_t batch) {
  Require(tensor.ndim() == 1 && (Dim(tensor, 0) == 1 || Dim(tensor, 0) == batch), name,
          " must have shape [1] or [", batch, "], got ", tensor.shape());
  return {tensor.data(), Dim(tensor, 0) == 1 ? 0 : tensor.stride(0), tensor.dtype(),
          tensor.device().type() == Device::Type::kCpu};
}

Sampling::Args DescribeIndexed(const Context& context, const Tensor& logits, const Tensor& indices,
                               const Tensor& out) {
  RequireRank("logits", logits, 2);
  RequireRank("indices", indices, 1);
  RequireIndices("indices", indices);
  RequireShape("out", out, indices.shape(), "indices", indices);
  RequireIndices("out", out);
  Sampling::Args args = Describe(logits, out);
  args.indices = ColumnOf("indices", indices, args.batch);
  for (std::int64_t i = 0; args.indices.on_host && !context.check_only && i < args.batch; ++i) {
    RequireIndex("indices", args.indices.Integer(i), args.logit_rows);
  }
  return args;
}

// One value on the host goes into the common settings, so that a GPU needs no copy of it.
bool IsHostScalar(const Column& column) { return column && column.on_host && column.stride == 0; }

void SetTopK(Sampling::Args& args, std::string_view name, const std::optional<Tensor>& k) {
  if (!k) return;
  RequireIndices(name, *k);
  args.k = ColumnOf(name, *k, args.batch);
  if (args.batch > 0 && IsHostScalar(args.k)) args.common.k = std::exchange(args.k, {}).Integer(0);
}

void SetTopP(Sampling::Args& args, std::string_view name, const std::optional<Tensor>& p) {
  if (!p) return;
  RequireAnyFloat(name, *p);
  args.p = ColumnOf(name, *p, args.batch);
  if (args.batch > 0 && IsHostScalar(args.p)) args.common.p = std::exchange(args.p, {}).Part(0);
}

void SetFromTensors(Sampling::Args& args, const std::optional<Tensor>& temperature,
                    const Tensor& seed, const Tensor& offset) {
  if (temperature) {
    RequireAnyFloat("temperature", *temperature);
    args.temperature = ColumnOf("temperature", *temperature, args.batch);
  }
  RequireDataType("seed", seed, {DataType::kInt64});
  RequireDataType("offset", offset, {DataType::kInt64});
  args.seed = ColumnOf("seed", seed, args.batch);
  args.offset = ColumnOf("offset", offset, args.batch);
  args.seed_per_row = seed.size(0) != 1;
}

// From the system each time: a generator's state would be copied into every forked worker.
std::uint64_t FreshSeed() {
  thread_local std::random_device source;
  return std::uint64_t{source()} << 32 | source();
}

void Sample(const Context& context, const Sampling::Args& args) {
  if (args.batch > 0) Run<Sampling>(context, args);
}

}  // namespace

Features FeaturesOf(const Sampling::Args& args) {
  using Feature = Sampling::Feature;
  Features features(args.dtype, args.out_dtype);
  for (const Column* column :
       {&args.k, &args.p, &args.temperature, &args.seed, &args.offset, &args.indices}) {
    if (!*column) continue;
    features.Add(column->dtype == DataType::kFloat64 ? Features(Feature::kDoubleSettings)
                                                     : Features(column->dtype));
  }
  switch (args.common.filter) {
    case sampling::Filter::kTopKFirst:
      break;
    case sampling::Filter::kJoint:
      features.Add(Feature::kJointFilter);
      break;
    case sampling::Filter::kClipped:
      features.Add(Feature::kClippedFilter);
      break;
  }
  return features.AddIf(args.k || args.common.k > 0, Feature::kTopK)
      .AddIf(args.p || !args.common.p.IsWhole(), Feature::kTopP)
      .AddIf(args.temperature || args.common.temperature != 1, Feature::kTemperature)
      .AddIf(static_cast<bool>(args.indices), Feature::kIndices)
      .AddIf(args.seed || args.offset, Feature::kSeedTensors);
}

void TopKTopPSampleInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Sampling::Args args = DescribeBatch(arguments["logits"], arguments["out"]);
  SetTopK(args, "k", arguments["k"]);
  SetTopP(args, "p", arguments["p"]);
  if (arguments.Has("temperature")) {
    SetFromTensors(args, arguments["temperature"], arguments["seed"], arguments["offset"]);
  } else {
    args.common_seed = arguments["seed"];
    args.common_offset = arguments["offset"];
  }
  Sample(context, args);
}

INFINI_OPS_DEFINE(TopKTopPSampleInfinilm, Sampling);

void TopKTopPSamplingFromLogits::Forward(const Context& context, const Arguments& arguments) {
  const std::optional<Tensor> indices = arguments["indices"];
  const std::string_view order = arguments["filter_apply_order"];
  const std::optional<std::uint64_t> seed = arguments["seed"];
  const std::optional<std::uint64_t> offset = arguments["offset"];
  Require(order == "top_k_first" || order == "joint",
          R"(filter_apply_order must be "top_k_first" or "joint", got ")", order, "\"");

  Sampling::Args args =
      indices ? DescribeIndexed(context, arguments["logits"], *indices, arguments["out"])
              : DescribeBatch(arguments["logits"], arguments["out"]);
  SetTopK(args, "top_k", arguments["top_k"]);
  SetTopP(args, "top_p", arguments["top_p"]);
  if (order == "joint") args.common.filter = sampling::Filter::kJoint;
  args.common_seed = seed ? *seed : FreshSeed();
  args.common_offset = offset.value_or(0);
  Sample(context, args);
}

INFINI_OPS_DEFINE(TopKTopPSamplingFromLogits, Sampling);

void TopKTopPSampler::Forward(const Context& context, const Arguments& arguments) {
  Sampling::Args args = DescribeBatch(arguments["logits"], arguments["out"]);
  SetTopK(args, "k", arguments["k"]);
  SetTopP(args, "p", arguments["p"]);
  args.common_seed = FreshSeed();
  Sample(context, args);
}

INFINI_OPS_DEFINE(TopKTopPSampler, Sampling);

void RandomSampleInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const double random_val = arguments["random_val"];
  const double top_p = arguments["topp"];
  const double temperature = arguments["temperature"];
  const Tensor out = arguments["out"];
  RequireRank("logits", logits, 1);
  Require(random_val >= 0 && random_val <= 1, "random_val must be in [0, 1], got ", random_val);
  Require(out.numel() == 1, "out must have one element, got shape ", out.shape());
  RequireIndices("out", out);

  Sampling::Args args = Describe(logits, out);
  args.common.k = arguments["topk"];
  args.common.p = Fraction::Of(top_p);
  args.common.temperature = static_cast<float>(temperature);
  args.common.filter = sampling::Filter::kClipped;
  args.common.given_draw = Fraction::Of(random_val);
  Sample(context, args);
}

INFINI_OPS_DEFINE(RandomSampleInfinilm, Sampling);

}  // namespace infini::ops
