// An expert layer, a chunk of tokens at a time: a sort of the slots by expert, the two products
// with ragged groups, and each token's weighted sum of its rows. fp8 weights add a quantization
// before their product.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/experts/layer/sorted_slots.h"
#include "gpu/product/layout.h"
#include "primitives/elementwise/quantize_rows.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {
namespace {

Tensor TensorOf(const Context& context, const MatrixView& view, std::int64_t rows,
                std::int64_t columns, DataType dtype) {
  return {view.data,
          {static_cast<Tensor::Size>(rows), static_cast<Tensor::Size>(columns)},
          dtype,
          context.device,
          {view.row_stride, view.column_stride}};
}

// Runs a product that lacks only its `a`, which is the `rows` of `input` or their quantization.
void Project(const Context& context, experts::Projection product, const MatrixView& input,
             std::int64_t rows) {
  MatrixView& a = product.a;
  a = input;
  if (!product.TakesFloat8Rows() || product.k == 0) return Run<Product>(context, product);

  const std::int64_t row_scales = product.ScalesPerRow();
  const Scratch bytes(context, rows * product.k);
  const Scratch scales(context, rows * row_scales * sizeof(float));
  a = {bytes.data(), 0, product.k, 1};
  product.a.scales = {scales.data<float>(), 0, row_scales, row_scales > 1 ? 1 : 0};
  const Tensor values = TensorOf(context, input, rows, product.k, product.dtype);
  const Quantization quantization{
      product.RowQuantizer(),
      TensorOf(context, {scales.data(), 0, row_scales, 1}, rows, row_scales, DataType::kFloat32)};
  Run<QuantizeRows>(context, {values, values, nullptr, quantization,
                              TensorOf(context, a, rows, product.k, product.a.dtype)});
  Run<Product>(context, product);
}

void SumRows(const Context& context, const ExpertLayer::Args& args, const MatrixView& results,
             const SortedSlots& sorted) {
  ExpertSum::Args sum{results.data,
                      args.out.data,
                      args.dtype(),
                      args.num_tokens,
                      args.choices.top_k,
                      args.down.n,
                      {0, results.row_stride, 1},
                      {args.out.row_stride, args.out.column_stride}};
  sum.weights = args.choices.weights;
  sum.rows = sorted.rows();
  Run<ExpertSum>(context, sum);
}

void RunChunk(const Context& context, const ExpertLayer::Args& args) {
  // Up to here the sorted tokens stay in L2. Beyond it, the first product gathers them.
  constexpr std::int64_t kMostCopiedBytes = 16 << 20;
  const auto element_bytes = static_cast<std::int64_t>(kDataTypeToSize.at(args.dtype()));
  const std::int64_t slots = args.num_tokens * args.choices.top_k;
  const std::int64_t width = args.down.n, inner = args.down.k;
  const Scratch wide_scratch(context, slots * width * element_bytes);
  const Scratch inner_scratch(context, slots * inner * element_bytes);
  const MatrixView wide_rows{wide_scratch.data(), 0, width, 1};  // The tokens, later the results.
  const MatrixView inner_rows{inner_scratch.data(), 0, inner, 1};

  const bool copies = inner > 0 && slots * width * element_bytes <= kMostCopiedBytes &&
                      HasWholeVectors(args.input, width, element_bytes);
  const SortedSlots sorted(context, args, copies ? wide_rows.data : nullptr);
  const auto with_groups = [&](experts::Projection product, const MatrixView& out) {
    product.m = slots;
    product.out = out;
    product.groups.ends = sorted.ends();
    product.groups.end_stride = 1;
    product.groups.may_skip_padding = true;
    return product;
  };

  experts::Projection gate_up = with_groups(args.gate_up, inner_rows);
  gate_up.groups.may_skip_padding = !args.down.TakesFloat8Rows();  // All rows are quantized.
  if (copies) {
    Project(context, gate_up, wide_rows, slots);
  } else if (inner > 0) {
    gate_up.groups.sources = sorted.tokens();
    Project(context, gate_up, args.input, args.num_tokens);
  }
  experts::Projection down = with_groups(args.down, wide_rows);
  down.groups.has_early_ends = true;
  Project(context, down, inner_rows, slots);
  SumRows(context, args, wide_rows, sorted);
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
