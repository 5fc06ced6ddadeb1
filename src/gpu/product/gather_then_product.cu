// A product that gathers its rows, through a copy of them, for the kernels that cannot. A thread
// copies one word.

#include "gpu/base/items.cuh"
#include "gpu/base/scratch.h"
#include "gpu/base/vector.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

template <typename Word>
__global__ void GatherRowsKernel(const MatrixView from, const int32_t* sources, Word* to,
                                 std::int64_t items, Divisor width) {
  ForEachItem(items, [&](std::int64_t item) {
    std::int64_t row = item;
    const std::int64_t column = width.Split(row);
    to[item] = *from.At<const Word>(0, sources[row], column);
  });
}

// Makes `m` dense rows of `width` elements.
void GatherRows(const Context& context, const Product::Args& args, MatrixView from,
                std::int64_t width, std::int64_t element_bytes, void* to) {
  const auto launch = [&](auto word) {
    using Word = decltype(word);
    Launch(context, GatherRowsKernel<Word>, ShapeForItems(args.m * width), from,
           args.groups.sources, static_cast<Word*>(to), args.m * width, Divisor(width));
  };
  if (HasWholeVectors(from, width, element_bytes)) {
    width /= kVectorBytes / element_bytes;
    from.row_stride /= kVectorBytes / element_bytes;
    return launch(uint4{});
  }
  if (element_bytes == 4) return launch(Word<4>{});
  if (element_bytes == 2) return launch(Word<2>{});
  launch(Word<1>{});
}

bool GatherThenProduct(const Context& context, const Product::Args& args) {
  if (args.groups.sources == nullptr) return false;
  const auto element_bytes = static_cast<std::int64_t>(kDataTypeToSize.at(args.a.dtype));
  const FactorScales& scales = args.a.scales;
  std::int64_t row_scales = scales.line_stride == 0 ? 0 : 1;
  if (scales.depth_stride != 0) row_scales *= CeilDiv<std::int64_t>(args.k, FactorScales::kBlock);
  const Scratch rows(context, args.m * args.k * element_bytes);
  const Scratch gathered_scales(context, args.m * row_scales * sizeof(float));

  Product::Args ordinary = args;
  ordinary.groups.sources = nullptr;
  static_cast<MatrixView&>(ordinary.a) = {rows.data(), 0, args.k, 1};
  GatherRows(context, args, args.a, args.k, element_bytes, rows.data());
  if (row_scales > 0) {
    ordinary.a.scales = {gathered_scales.data<float>(), 0, row_scales, row_scales > 1 ? 1 : 0};
    GatherRows(context, args,
               {const_cast<float*>(scales.data), 0, scales.line_stride, scales.depth_stride},
               row_scales, sizeof(float), gathered_scales.data());
  }
  Run<Product>(context, ordinary);
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, GatherThenProduct, Level::kPortable,
                      Features(kFloats, kDecodedFactors, kGateActivations,
                               Product::Feature::kRaggedGroups, Product::Feature::kGatheredRows,
                               Product::Feature::kInterleavedGate,
                               Product::Feature::kPermutedColumns,
                               Product::Feature::kFloat32Addend),
                      /*priority=*/6);

}  // namespace
}  // namespace infini::ops::gpu
