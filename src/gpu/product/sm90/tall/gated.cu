#include <cstdint>

#include "gpu/product/sm90/tall/gated_consumer.cuh"
#include "gpu/product/sm90/tall/kernel.cuh"

namespace infini::ops::gpu::tall {
namespace {

// Whether the addend, if there is one, can be read two elements at a time.
bool HasPairedAddend(const Product::Args& args) {
  const MatrixView& addend = args.epilogue.addend;
  return addend.data == nullptr ||
         (addend.column_stride == 1 && (addend.row_stride | addend.group_stride) % 2 == 0 &&
          reinterpret_cast<std::uintptr_t>(addend.data) % 4 == 0);
}

bool TallProduct(const Context& context, const Product::Args& args) {
  if (!args.epilogue.is_gated || args.m <= kFewRows || !HasPairedAddend(args)) return false;
  return DispatchHalfFloat(args.dtype, [&](auto zero) {
    return LaunchTall<decltype(zero), GatedConsumer>(context, args);
  });
}

INFINI_OPS_GPU_KERNEL(Product, TallProduct, Level::kSm90,
                      Features(kHalfFloats, kFusedActivation, Product::Feature::kBatch));

}  // namespace
}  // namespace infini::ops::gpu::tall
