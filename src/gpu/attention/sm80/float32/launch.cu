// fp32 attention on tensor cores, as accurate as in fp32 arithmetic: see split_tf32.cuh. It takes
// its items as the general kernel does, which also computes again any tile that ends with a NaN.

#include <cstdint>

#include "gpu/attention/general/plan.cuh"
#include "gpu/attention/general/schedule.cuh"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/float32/row_tile.cuh"
#include "gpu/attention/sm80/layout.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu::float32 {
namespace {

__global__ void __launch_bounds__(kThreads, 3)
    Float32Kernel(const __grid_constant__ Attention::Args args,
                  const __grid_constant__ general::Plan plan, const __grid_constant__ Layout layout,
                  SplitResults splits, NanAlarm* alarm, const __grid_constant__ IndexGuard guard) {
  __shared__ general::Item item;
  WaitForPreviousKernel();
  for (int64_t number = blockIdx.x; number < plan.num_items; number += gridDim.x) {
    __syncthreads();  // Every warp is done with the item before.
    if (threadIdx.x == 0) {
      item = general::FindItem(args, plan, number, kTileRows, guard);
      general::ListSplitSequence(plan, item, splits);
    }
    __syncthreads();
    if (!general::RowOf(args, item, 0).exists) continue;
    RowTile tile(args, item, layout, guard);
    tile.Attend(general::KeysOf(args, plan, item, kTileRows));
    AllowNextKernel();
    if (tile.Finish(plan, splits)) alarm->is_raised = 1;
  }
}

bool Float32Attention(const Context& context, const Attention::Args& args) {
  const auto has_quads = [](const attention::Operand& operand, int dims) {
    return HasRowsOf(sizeof(Quad), operand, DataType::kFloat32, dims);
  };
  const Layout layout(args);
  if (!has_quads(args.q, args.head_dim) || !has_quads(args.k, args.head_dim) ||
      !has_quads(args.v, args.value_dim) ||
      layout.size_bytes() + sizeof(general::Item) > FactsOf(context).shared_bytes_per_block) {
    return false;
  }
  const ZeroedCounters counters(context, sizeof(NanAlarm));
  auto* const alarm = counters.data<NanAlarm>();
  general::RunInSplits(
      context, args, kTileRows, [&](const general::Plan& plan, const SplitResults& splits) {
        Launch(context, Float32Kernel, {GridFor(plan.num_items), kThreads, layout.size_bytes()},
               args, plan, layout, splits, alarm, IndexGuard(context));
      });
  RedoTilesWithNans(context, args, alarm);
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, Float32Attention, Level::kSm80,
                      Features(DataType::kFloat32, attention::kAddressing, attention::kScoring,
                               attention::kMasks, attention::kFinishing),
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu::float32
