#include "gpu/product/sm90/packed/kernel.cuh"

namespace infini::ops::gpu::packed {
namespace {

bool HopperPackedBFloat16Product(const Context& context, const Product::Args& args) {
  return LaunchOnHopper<BFloat16>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, HopperPackedBFloat16Product, Level::kSm90,
                      Features(DataType::kBFloat16, kPackedFeatures), /*priority=*/11);

}  // namespace
}  // namespace infini::ops::gpu::packed
