#pragma once

// Prefill attention on Hopper. One block stays on each SM and draws tile after tile. Its first
// warpgroup copies with TMA; each of the others multiplies one strip of the tile with `wgmma`.
//
// The consumers' loop is sensitive to code generation: equivalent rewrites have cost 5%, so
// benchmark any edit. That is why options beyond a positive scale go to a variant of their own.

#include <numeric>

#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/attention/sm90/prefill/consumer.cuh"
#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/attention/sm90/prefill/producers.cuh"
#include "gpu/base/launch.h"

namespace infini::ops::gpu::prefill {

template <typename Shape>
inline constexpr int kHopperThreads = (1 + Shape::kConsumers) * kWarpgroupThreads;

template <typename T, typename Shape, bool kScored>
__global__ void __launch_bounds__(kHopperThreads<Shape>, 1)
    HopperPrefillKernel(const __grid_constant__ HopperParams params) {
  // The producers hand the consumers all the registers they can spare.
  constexpr int kProducerRegisters = Shape::kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = (512 - kProducerRegisters) / Shape::kConsumers / 8 * 8;

  extern __shared__ __align__(1024) char hopper_shared[];
  auto& shared = *reinterpret_cast<HopperShared<Shape>*>(hopper_shared);
  if (threadIdx.x == 0) {
    PrefetchTensorMap(params.q_map);
    PrefetchTensorMap(params.k_map);
    PrefetchTensorMap(params.v_map);
    shared.InitBarriers(params.cluster_size);
  }
  ClusterSyncRelaxed();
  AllowNextKernel();
  WaitForPreviousKernel();

  // No block may leave while the other of its cluster can still signal it.
  const int warp = UniformWarpIndex();
  if (warp < 4) {
    SetMaxNRegDec<kProducerRegisters>();
    if (warp == 0) ProduceTiles(params, shared);
    if (warp == 1) ProduceBlocks<false>(params, shared);
    if (warp == 2) ProduceBlocks<true>(params, shared);
    ClusterSyncRelaxed();
  } else {
    SetMaxNRegInc<kConsumerRegisters>();
    Consumer<T, Shape, kScored>(params, shared, warp - 4).Run();
    ClusterSyncRelaxed();
  }
}

// Fills in all of `params` but its guard, tickets and alarm. False if TMA cannot fetch a tensor.
template <typename Shape>
bool PlanHopper(const Attention::Args& args, int cluster_size, HopperParams& params) {
  constexpr int kSwizzleRows = 8;
  int box_keys = Shape::kBlockKeys;
  if (args.block_table) box_keys = static_cast<int>(std::gcd<int64_t>(box_keys, args.kv_tokens));
  if (box_keys == Shape::kBlockKeys) box_keys /= cluster_size;
  if (box_keys % kSwizzleRows != 0 || (args.block_table && args.left_pads)) return false;

  const auto schedule = Schedule<kWarpgroupQueries>::Plan(args, Shape::kConsumers * cluster_size);
  if (!schedule) return false;
  params.args = args;
  params.schedule = *schedule;
  params.folds_scale = IsPlain(args);
  params.temperature = Temperature::Of(params.folds_scale ? args.scale : 1);
  params.cluster_size = cluster_size;
  params.box_keys = box_keys;

  const auto encode_cache = [&](CUtensorMap& map, const attention::Operand& cache, int dim) {
    return EncodeTensorMap<Element>(map, cache.data, dim,
                                    {{args.kv_tokens, cache.token_stride, box_keys},
                                     {args.num_kv_heads, cache.head_stride, 1},
                                     {args.kv_entries, cache.entry_stride, 1}});
  };
  return encode_cache(params.k_map, args.k, args.head_dim) &&
         encode_cache(params.v_map, args.v, args.value_dim) &&
         EncodeTensorMap<Element>(params.q_map, args.q.data, args.head_dim,
                                  {{args.query_tokens, args.q.token_stride, kWarpgroupQueries},
                                   {args.num_heads, args.q.head_stride, 1},
                                   {args.query_offsets ? 1 : args.batch, args.q.entry_stride, 1}});
}

}  // namespace infini::ops::gpu::prefill
