// An expert layer, a chunk of tokens at a time: a sort of the slots by expert, the two products
// with ragged groups, and each token's weighted sum of its rows. fp8 weights add a quantization
// before their product.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/experts/layer/rows.h"
#include "gpu/experts/layer/sorted_slots.h"
#include "gpu/product/layout.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {
namespace {

// What the sort does for the first product, with `room` for a token in each row.
TokenCopies PlanCopies(const ExpertLayer::Args& args, void* room) {
  // Beyond this the first product gathers the tokens. On an H100, copying 16 MiB costs 3% more.
  constexpr std::int64_t kMostBytes = 12 << 20;
  const experts::Projection& product = args.gate_up;
  const auto element_bytes = static_cast<std::int64_t>(kDataTypeToSize.at(args.dtype()));
  const std::int64_t values = args.num_tokens * args.choices.top_k * product.k;
  if (product.n == 0 || values * element_bytes > kMostBytes ||
      !HasWholeVectors(args.input, product.k, element_bytes)) {
    return {};
  }
  const bool quantizes = product.row_granularity == Granularity::kGroup && element_bytes == 2 &&
                         product.k % Quantizer::kGroupSize == 0;
  return {room, quantizes ? static_cast<float*>(room) + values / sizeof(float) : nullptr};
}

void Project(const Context& context, experts::Projection product, const MatrixView& input,
             std::int64_t rows) {
  const ProductInput held(context, product, input, rows);
  Run<Product>(context, product);
}

void RunChunk(const Context& context, const ExpertLayer::Args& args) {
  const std::int64_t slots = args.num_tokens * args.choices.top_k;
  const SlotRows wide(context, args, args.down.n);  // The tokens, and later the results.
  const SlotRows inner(context, args, args.down.k);
  const TokenCopies copies = PlanCopies(args, wide.view().data);
  const SortedSlots sorted(context, args, copies);
  const auto with_groups = [&](experts::Projection product, const SlotRows& out) {
    product.m = slots;
    product.out = out.view();
    product.groups.ends = sorted.ends();
    product.groups.end_stride = 1;
    product.groups.may_skip_padding = true;
    return product;
  };

  experts::Projection gate_up = with_groups(args.gate_up, inner);
  gate_up.groups.may_skip_padding = !args.down.TakesFloat8Rows();  // All rows are quantized.
  if (copies.scales != nullptr) {
    gate_up.SetRows(copies.rows, copies.scales);
    Run<Product>(context, gate_up);
  } else if (copies.rows != nullptr) {
    Project(context, gate_up, wide.view(), slots);
  } else if (gate_up.n > 0) {
    gate_up.groups.sources = sorted.tokens();
    Project(context, gate_up, args.input, args.num_tokens);
  }
  experts::Projection down = with_groups(args.down, wide);
  down.groups.has_early_ends = true;
  Project(context, down, inner.view(), slots);
  Run<ExpertSum>(context, args.SumOfRows(wide.view().data, sorted.rows()));
}

// The most scratch memory that a chunk takes, whichever kernels its products get.
std::size_t BoundOfChunk(const Context& context, const ExpertLayer::Args& args,
                         std::int64_t tokens) {
  constexpr std::int64_t kAlignmentBytes = 4 << 10;  // Of all its pieces.
  return tokens * args.choices.top_k * args.MaxSlotBytes() + kAlignmentBytes +
         SortedSlots::BytesFor(context, args.Chunk(0, tokens));
}

// A short workspace makes the chunks smaller, but not so small that the launches take all the time.
std::int64_t ChunkTokens(const Context& context, const ExpertLayer::Args& args) {
  constexpr int kLeastSlots = 256;
  const auto wanted = static_cast<int>(args.ChunkTokens());
  const int fitting = MostThatFitScratch(
      context, wanted, [&](int tokens) { return BoundOfChunk(context, args, tokens); });
  return std::min(wanted, std::max(fitting, kLeastSlots / args.choices.top_k));
}

bool SortedExpertLayer(const Context& context, const ExpertLayer::Args& args) {
  const std::int64_t tokens = ChunkTokens(context, args);
  // A chunk writes `out` only after it has had all its memory. One that follows must not fail
  // either.
  if (tokens < args.num_tokens && context.handle.workspace() != nullptr) {
    const Scratch for_any_chunk(context, BoundOfChunk(context, args, tokens));
  }
  for (std::int64_t first = 0; first < args.num_tokens; first += tokens) {
    RunChunk(context, args.Chunk(first, tokens));
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertLayer, SortedExpertLayer, Level::kPortable, kExpertLayerFeatures);

}  // namespace
}  // namespace infini::ops::gpu
