// A gated product as its two halves, with scratch memory between them, for any gate and shape.

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "primitives/elementwise/elementwise.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu {
namespace {

bool ProductThenGate(const Context& context, const Product::Args& args) {
  if (!args.epilogue.is_gated) return false;
  const std::int64_t matrices = args.groups.is_ragged ? 1 : args.groups.count;
  const std::int64_t matrix = args.m * args.n;
  const Scratch scratch(context, matrices * matrix * kDataTypeToSize.at(args.dtype));
  Product::Args ungated = args;
  ungated.epilogue.is_gated = false;
  ungated.epilogue.gate = {};
  ungated.groups.may_skip_padding = false;
  ungated.out = {scratch.data(), matrices == 1 ? 0 : matrix, args.n, 1};
  Run<Product>(context, ungated);

  // The columns `first + j * step` of a view, as many as `out` has.
  const auto columns_of = [&](const MatrixView& view, std::int64_t first, std::int64_t step) {
    return Tensor(Advanced(view.data, view.Offset(0, 0, first), args.dtype),
                  {static_cast<Tensor::Size>(matrices), static_cast<Tensor::Size>(args.m),
                   static_cast<Tensor::Size>(args.OutColumns())},
                  args.dtype, context.device,
                  {view.group_stride, view.row_stride, view.column_stride * step});
  };
  Run<MapElements>(
      context, MapElements::Gated(args.epilogue.gate, columns_of(ungated.out, 0, args.GateStep()),
                                  columns_of(ungated.out, args.UpOffset(), args.GateStep()),
                                  columns_of(args.out, 0, 1)));
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, ProductThenGate, Level::kPortable,
                      Features(kFloats, kDecodedFactors, kTiledGroups, kGateActivations,
                               Product::Feature::kInterleavedGate,
                               Product::Feature::kFloat32Addend),
                      /*priority=*/4);

}  // namespace
}  // namespace infini::ops::gpu
