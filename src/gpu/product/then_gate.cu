// The gated product as its two halves, with scratch memory between them, for any shape.

#include "primitives/product/gated_product.h"

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops::gpu {
namespace {

bool ProductThenGate(const Context& context, const GatedProduct::Args& args) {
  MatrixProduct::Args product = args.product;
  const auto as_tensor = [&](const MatrixView& view, std::int64_t columns) {
    const Tensor::Shape shape{static_cast<Tensor::Size>(product.batch),
                              static_cast<Tensor::Size>(product.m),
                              static_cast<Tensor::Size>(columns)};
    return Tensor(view.data, shape, product.dtype, context.device,
                  {view.batch_stride, view.row_stride, view.column_stride});
  };
  const std::int64_t half = product.n / 2, matrix = product.m * product.n;
  const Scratch scratch(context, product.batch * matrix * kDataTypeToSize.at(product.dtype));
  product.out = {scratch.data(), product.batch == 1 ? 0 : matrix, product.n, 1};
  Run<MatrixProduct>(context, product);
  const Tensor both = as_tensor(product.out, product.n);
  Run<MapElements>(
      context, MapElements::Gated(Gate{}, Narrow(both, -1, 0, half), Narrow(both, -1, half, half),
                                  as_tensor(args.product.out, half)));
  return true;
}

INFINI_OPS_GPU_KERNEL(GatedProduct, ProductThenGate, Level::kPortable, Features());

}  // namespace
}  // namespace infini::ops::gpu
