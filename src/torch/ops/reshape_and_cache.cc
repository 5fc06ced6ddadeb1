#include "infini/ops/reshape_and_cache.h"

#include "torch/primitives/primitives.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

bool TorchReshapeAndCache(const Context& context, const ReshapeAndCache::Args& args) {
  return TorchWriteCache(context, CacheWriteOf(args));
}

[[maybe_unused]] const bool kReshapeAndCacheAdded =
    AddKernel<ReshapeAndCache, TorchReshapeAndCache>(kHandWrittenSlot, "TorchReshapeAndCache",
                                                     kSlotWrites);

}  // namespace
}  // namespace infini::ops::torch_backend
