#include "gpu/product/sm90/tall/kernel.cuh"
#include "gpu/product/sm90/tall/scaled_consumer.cuh"

namespace infini::ops::gpu::tall {
namespace {

bool TallInt8Product(const Context& context, const Product::Args& args) {
  return HasAtMostBias(args.epilogue) && LaunchTall<std::int8_t, ScaledConsumer>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, TallInt8Product, Level::kSm90, Features(DataType::kInt8),
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu::tall
