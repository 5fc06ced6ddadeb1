// Products of bf16 and of int8 on AMX. A few rows are left to the streaming methods.

#include "cpu/base/kernel.h"
#include "cpu/product/driver.h"
#include "cpu/product/tile_unit.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Below this, dot products are as fast, and have nothing to pack.
constexpr int64_t kMinRows = 5;

template <typename Words>
bool RunOnTiles(const Product::Args& args) {
  if (args.m < kMinRows) return false;
  RunProduct(BlockedFor<TileUnit<Words>>(args), args);
  return true;
}

bool MultiplyWithTiles(const Context& /*context*/, const Product::Args& args) {
  return RunOnTiles<BFloat16Pairs>(args);
}

bool MultiplyInt8WithTiles(const Context& /*context*/, const Product::Args& args) {
  return RunOnTiles<Int8Quads>(args);
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyWithTiles, Features(DataType::kBFloat16, kDrivenFeatures),
                      /*priority=*/1);
INFINI_OPS_CPU_KERNEL(Product, MultiplyInt8WithTiles, Features(DataType::kInt8));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
