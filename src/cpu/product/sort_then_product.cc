// A product with permuted weights, through a sorted copy of its input.

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "primitives/product/sorted_input.h"

namespace infini::ops::cpu::baseline {
namespace {

bool SortThenProduct(const Context& context, const Product::Args& args) {
  if (!args.b.format.is_permuted) return false;
  RequireValidIndices(args);
  const Scratch<char> scratch(SortedInput::BytesFor(args));
  const SortedInput input(args, scratch.data());
  DispatchFloat(args.dtype, [&](auto zero) {
    ParallelFor(input.CountRows(), GrainFor(args.k), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const RowTile row = input.Row(index);
        for (int position = 0; row.rows > 0 && position < args.k; ++position) {
          input.Copy<decltype(zero)>(row, position);
        }
      }
    });
  });
  Run<Product>(context, input.OrdinaryProduct());
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, SortThenProduct, kSortedInputFeatures, /*priority=*/2);

}  // namespace
}  // namespace infini::ops::cpu::baseline
