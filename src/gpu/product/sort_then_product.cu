// A product with permuted weights, through a sorted copy of its input, so that it gets the fast
// kernels too. A thread copies one element.

#include "gpu/base/items.cuh"
#include "gpu/base/scratch.h"
#include "primitives/product/sorted_input.h"

namespace infini::ops::gpu {
namespace {

template <typename T>
__global__ void SortInputKernel(const SortedInput input, std::int64_t items, Divisor depth) {
  ForEachItem(items, [&](std::int64_t item) {
    const auto position = static_cast<int>(depth.Split(item));
    const RowTile row = input.Row(item);
    if (row.rows > 0) input.Copy<T>(row, position);
  });
}

bool SortThenProduct(const Context& context, const Product::Args& args) {
  if (!args.b.format.is_permuted) return false;
  const Scratch scratch(context, SortedInput::BytesFor(args));
  const SortedInput input(args, scratch.data());
  const std::int64_t items = input.CountRows() * args.k;
  DispatchFloat(args.dtype, [&](auto zero) {
    Launch(context, SortInputKernel<decltype(zero)>, ShapeForItems(items), input, items,
           Divisor(args.k));
  });
  Run<Product>(context, input.OrdinaryProduct());
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, SortThenProduct, Level::kPortable, kSortedInputFeatures,
                      /*priority=*/5);

}  // namespace
}  // namespace infini::ops::gpu
