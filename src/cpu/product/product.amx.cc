// Products of bf16 and of int8 on AMX. A few rows are left to the streaming methods.

#include "cpu/base/kernel.h"
#include "cpu/product/driver.h"
#include "cpu/product/streaming.h"
#include "cpu/product/tile_unit.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Below this, dot products are as fast, and have nothing to pack.
constexpr int64_t kMinRows = 5;

// Only a ragged group comes here with fewer rows.
Method ChooseMethod(const Product::Args& args) {
  if (args.m < kMinRows && SuitsDotProducts<BFloat16Pairs>(args)) {
    return DotProducts<BFloat16Pairs>::Get(args.k);
  }
  return BlockedFor<TileUnit<BFloat16Pairs>>(args);
}

bool RunOnTiles(Method (*choose)(const Product::Args&), const Product::Args& args) {
  if (args.m < kMinRows) return false;
  RunProduct(choose, args);
  return true;
}

bool MultiplyWithTiles(const Context& /*context*/, const Product::Args& args) {
  return RunOnTiles(ChooseMethod, args);
}

bool MultiplyInt8WithTiles(const Context& /*context*/, const Product::Args& args) {
  return RunOnTiles(BlockedFor<TileUnit<Int8Quads>>, args);
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyWithTiles, Features(DataType::kBFloat16, kDrivenFeatures),
                      /*priority=*/1);
INFINI_OPS_CPU_KERNEL(Product, MultiplyInt8WithTiles, Features(DataType::kInt8));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
