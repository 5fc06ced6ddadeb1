#include "gpu/sampling/filtered_softmax.cuh"

namespace infini::ops::gpu {
namespace {

bool WriteDistributionsInBlocks(const Context& context, const FilteredSoftmax::Args& args) {
  sampling::DispatchAnyFloat(args.logits.dtype, [&](auto x) {
    LaunchFilteredSoftmax<decltype(x), SingleBlock>(context, args, 1);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(FilteredSoftmax, WriteDistributionsInBlocks, Level::kPortable,
                      Features(sampling::kFilters, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::gpu
