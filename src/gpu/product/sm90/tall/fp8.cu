#include "gpu/product/sm90/tall/kernel.cuh"
#include "gpu/product/sm90/tall/scaled_consumer.cuh"

namespace infini::ops::gpu::tall {
namespace {

bool TallFp8Product(const Context& context, const Product::Args& args) {
  return HasAtMostBias(args.epilogue) && LaunchTall<Float8E4M3, ScaledConsumer>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, TallFp8Product, Level::kSm90,
                      Features(DataType::kFloat8E4M3, Product::Feature::kDepthScales,
                               Product::Feature::kRaggedGroups),
                      /*priority=*/-2);

}  // namespace
}  // namespace infini::ops::gpu::tall
