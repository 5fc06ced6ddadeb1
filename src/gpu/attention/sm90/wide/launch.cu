// Attention on Hopper for heads wider than 256: latent attention, whose values are the start of its
// keys, and separate keys and values.
//
// One thread block stays on each SM. Two warpgroups each own half of its tile's columns, and a
// third feeds them. Shared memory holds the queries and two stages of 64 rows, which are two blocks
// of a latent cache, or else one of keys and one of values.

#include <cstdint>
#include <numeric>

#include "gpu/attention/sm80/decode/prefetch.cuh"
#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/attention/sm90/wide/consumers.cuh"
#include "gpu/attention/sm90/wide/pipeline.cuh"
#include "gpu/attention/sm90/wide/producers.cuh"
#include "gpu/base/launch.h"

namespace infini::ops::gpu::wide {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    HopperWideKernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char wide_shared[];
  auto& shared = *reinterpret_cast<Shared*>(wide_shared);
  const int warp = UniformWarpIndex();
  if (warp == 0 && ElectOne()) shared.InitBarriers(params);
  if (warp == 1 && params.uses_tma && ElectOne()) {
    PrefetchTensorMap(params.k_map);
    if (!params.shares_stages) PrefetchTensorMap(params.v_map);
  }
  if (warp == 3 && blockIdx.x == 0) decode::PrefetchIndices(params.args, blockIdx.y * 32 + Lane());
  ClusterSyncRelaxed();
  AllowNextKernel();

  // Only the first warp waits for the previous kernel, since the others wait for its pieces. No
  // block may leave while the other of its cluster can still signal it.
  if (warp < 4) {
    SetMaxNRegDec<96>();
    if (warp == 0) {
      ProducePieces(params, shared);
    } else if (!params.uses_tma) {
      RowLoader loader(params, shared, warp - 1);
      shared.ForEachPiece([&](Piece& piece) { loader.Load(piece); });
    } else if (warp == 1) {
      BoxLoader loader(params, shared);
      shared.ForEachPiece([&](Piece& piece) { loader.Load(piece); });
    }
    ClusterSyncRelaxed();
  } else if (warp < 8) {
    SetMaxNRegInc<216>();
    FirstConsumer<T> consumer(params, shared);
    shared.ForEachPiece([&](const Piece& piece) { consumer.Attend(piece); });
    ClusterSyncRelaxed();
  } else {
    SetMaxNRegInc<192>();
    SecondConsumer<T>(params, shared).Run();
    ClusterSyncRelaxed();
  }
}

// Sets the way of loading. TMA needs runs of keys that are whole swizzle patterns.
void PlanLoads(Params& params) {
  constexpr int kSwizzleRows = 8;
  const Attention::Args& args = params.args;
  const auto element_bytes = static_cast<int>(kDataTypeToSize.at(args.kv_dtype));
  params.k_format = {element_bytes, args.head_dim * element_bytes};
  params.v_format = {element_bytes, args.value_dim * element_bytes};
  const bool has_pairs = params.plan.band_tiles.value() % 2 == 0 && element_bytes > 1;
  const int cluster_size = has_pairs ? 2 : 1;
  int box_keys = kBlockKeys / cluster_size;
  if (args.block_table) box_keys = static_cast<int>(std::gcd<int64_t>(box_keys, args.kv_tokens));
  const auto encode = [&](CUtensorMap& map, const attention::Operand& cache, int dims) {
    const TensorMapAxis axes[] = {{args.kv_tokens, cache.token_stride, box_keys},
                                  {args.num_kv_heads, cache.head_stride, 1},
                                  {args.kv_entries, cache.entry_stride, 1}};
    return element_bytes == 1 ? EncodeTensorMap<uint8_t>(map, cache.data, dims, axes)
                              : EncodeTensorMap<Element>(map, cache.data, dims, axes);
  };
  params.uses_tma = box_keys % kSwizzleRows == 0 && !(args.block_table && args.left_pads) &&
                    encode(params.k_map, args.k, args.head_dim) &&
                    (params.shares_stages || encode(params.v_map, args.v, args.value_dim));
  if (!params.uses_tma) return;
  params.plan.cluster_size = cluster_size;
  params.plan.box_keys = box_keys;
}

bool HopperWideAttention(const Context& context, const Attention::Args& args) {
  if (!Accepts(args)) return false;
  Params params{Call(context, args)};
  PlanLoads(params);
  const auto kernel =
      DispatchHalfFloat(args.dtype, [](auto zero) { return HopperWideKernel<decltype(zero)>; });
  Run(context, params, [&](dim3 grid) {
    const auto cluster = static_cast<unsigned>(params.plan.cluster_size);
    Launch(context, kernel, {grid, kThreads, sizeof(Shared), cluster}, params);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, HopperWideAttention, Level::kSm90, kFeatures, /*priority=*/9);

}  // namespace
}  // namespace infini::ops::gpu::wide
