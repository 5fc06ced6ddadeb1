#pragma once

// Attention on Hopper, for prompts and for batches that mix them with decodes. One block stays on
// each SM and takes tile after tile.
//
//   warp 0            finds the tiles and fetches their queries   tile_producer.cuh
//   warps 1 to 3      fetch keys and values with TMA, widen fp8   block_producers.cuh
//   other warpgroups  each multiply one strip with `wgmma`        consumer.cuh
//
// tiling.cuh says what a tile is, and plan.cuh how a batch is dealt out.
//
// The consumers' loop is sensitive to code generation: equivalent rewrites have cost 5%, so
// benchmark any edit. That is why options beyond a positive scale go to a variant of their own.

#include "gpu/attention/guess.cuh"
#include "gpu/attention/sm90/prefill/block_producers.cuh"
#include "gpu/attention/sm90/prefill/config.cuh"
#include "gpu/attention/sm90/prefill/consumer.cuh"
#include "gpu/attention/sm90/prefill/launch.cuh"
#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/attention/sm90/prefill/tile_producer.cuh"
#include "gpu/base/launch.h"

namespace infini::ops::gpu::prefill {

// The lengths are needed one after the other, and a layer's weights have pushed them out of the L2.
__device__ __forceinline__ void PrefetchLengths(const Attention::Args& args) {
  if (blockIdx.x != 0 || threadIdx.x >= args.batch) return;
  if (args.query_offsets) PrefetchIndex(args.query_offsets, threadIdx.x);
  if (args.key_offsets) PrefetchIndex(args.key_offsets, threadIdx.x);
  if (args.key_lengths) PrefetchIndex(args.key_lengths, threadIdx.x);
}

template <typename Config>
__global__ void __launch_bounds__((1 + Config::kConsumers) * kWarpgroupThreads, 1)
    HopperPrefillKernel(const __grid_constant__ HopperParams params) {
  // The producers hand the consumers all the registers they can spare.
  constexpr int kProducerRegisters = Config::kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = (512 - kProducerRegisters) / Config::kConsumers / 8 * 8;

  extern __shared__ __align__(1024) char hopper_shared[];
  auto& shared = *reinterpret_cast<HopperShared<Config>*>(hopper_shared);
  if (threadIdx.x == 0) shared.InitBarriers(params.tiling.cluster_size());
  if (threadIdx.x == 32) {
    for (const CUtensorMap& map : params.q_maps) PrefetchTensorMap(map);
    PrefetchTensorMap(params.k_map);
    PrefetchTensorMap(params.v_map);
  }
  PrefetchLengths(params.args);
  ClusterSyncRelaxed();
  AllowNextKernel();
  const int warp = UniformWarpIndex();
  if (warp != 0 || !params.has_fixed_tiles) WaitForPreviousKernel();
  shared.plan.Start(params, shared.works());

  // No block may leave while the other of its cluster can still signal it.
  if (warp < 4) {
    SetMaxNRegDec<kProducerRegisters>();
    if (warp == 0) {
      ProduceTiles(params, shared);
    } else {
      ProduceBlocks(params, shared, warp - 1);
    }
    ClusterSyncRelaxed();
  } else {
    SetMaxNRegInc<kConsumerRegisters>();
    // Or the consumers read a special register in every step, to find their shared memory.
    void* const pinned =
        __cvta_shared_to_generic(Uniform(static_cast<int>(SharedAddress(&shared))));
    Consumer<Config>(params, *static_cast<HopperShared<Config>*>(pinned), warp - 4).Run();
    ClusterSyncRelaxed();
  }
}

template <typename Inputs, typename Shape>
HopperVariant VariantOf() {
  using Config = HopperConfig<Inputs, Shape>;
  static_assert(sizeof(HopperShared<Config>) <= 227 * 1024);
  HopperVariant variant;
  variant.kernel = HopperPrefillKernel<Config>;
  variant.shared_bytes = sizeof(HopperShared<Config>);
  variant.consumers = Config::kConsumers;
  variant.block_keys = Config::kBlockKeys;
  variant.value_dim = Config::kValueDim;
  return variant;
}

}  // namespace infini::ops::gpu::prefill
