#include "primitives/sampling/sampling.h"

#include <random>

#include "core/define.h"
#include "infini/ops/random_sample_infinilm.h"
#include "infini/ops/top_k_top_p_sample_infinilm.h"
#include "infini/ops/top_k_top_p_sampler.h"
#include "infini/ops/top_k_top_p_sampling_from_logits.h"
#include "ops/sampling/operands.h"

namespace infini::ops {
namespace {

using sampling::ColumnOf;
using sampling::Fraction;

// `out` and the rank of `logits` have been checked.
Sampling::Args Describe(const Tensor& logits, const Tensor& out) {
  const auto batch = static_cast<std::int64_t>(out.numel());
  sampling::IndexOutput<1> tokens;
  tokens.view.data = out.data();
  tokens.view.strides[0] = logits.ndim() == 2 ? out.stride(0) : 0;
  tokens.dtype = out.dtype();
  return {.logits = sampling::LogitsToSearch(logits, batch), .batch = batch, .out = tokens};
}

Sampling::Args DescribeBatch(const Tensor& logits, const Tensor& out) {
  RequireRank("logits", logits, 2);
  RequireShape("out", out, {logits.size(0)}, "logits", logits);
  RequireIndices("out", out);
  return Describe(logits, out);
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
    RequireIndex("indices", args.indices.Integer(i), args.logits.rows);
  }
  return args;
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
  return Features(args.logits.dtype, args.out.dtype, FeaturesOf(args.filters))
      .AddIf(static_cast<bool>(args.indices), Features(Feature::kIndices, args.indices.dtype))
      .AddIf(args.stream.seed || args.stream.offset,
             Features(Feature::kSeedTensors, DataType::kInt64));
}

void TopKTopPSampleInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Sampling::Args args = DescribeBatch(arguments["logits"], arguments["out"]);
  args.filters = sampling::FiltersOf(arguments, args.batch);
  if (arguments.Has("temperature")) {
    args.stream = sampling::StreamOf(arguments["seed"], arguments["offset"], args.batch);
  } else {
    args.stream.common_seed = arguments["seed"];
    args.stream.common_offset = arguments["offset"];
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
  args.filters = sampling::FiltersOf(arguments, args.batch, "top_k", "top_p");
  if (order == "joint") args.filters.common.filter = sampling::Filter::kJoint;
  args.stream.common_seed = seed ? *seed : FreshSeed();
  args.stream.common_offset = offset.value_or(0);
  Sample(context, args);
}

INFINI_OPS_DEFINE(TopKTopPSamplingFromLogits, Sampling);

void TopKTopPSampler::Forward(const Context& context, const Arguments& arguments) {
  Sampling::Args args = DescribeBatch(arguments["logits"], arguments["out"]);
  args.filters = sampling::FiltersOf(arguments, args.batch);
  args.stream.common_seed = FreshSeed();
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
  args.filters.common.k = arguments["topk"];
  args.filters.common.p = Fraction::Of(top_p);
  args.filters.common.temperature = static_cast<float>(temperature);
  args.filters.common.filter = sampling::Filter::kClipped;
  args.filters.common.given_draw = Fraction::Of(random_val);
  Sample(context, args);
}

INFINI_OPS_DEFINE(RandomSampleInfinilm, Sampling);

}  // namespace infini::ops
