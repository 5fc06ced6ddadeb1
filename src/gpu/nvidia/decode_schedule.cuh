#pragma once

// How the decode kernel deals keys to blocks, on the device, from the lengths of the moment.
//
// The key tiles of all sequences are laid end to end, and every worker takes an equal run of them:
// part of a long sequence, or many short ones.

#include <cstdint>

#include "core/strided.h"
#include "gpu/nvidia/decode_loader.cuh"
#include "ops/attention.h"

namespace infini::ops::gpu::decode {

// A gap of this many tiles follows each sequence, for the time it takes to start the next.
constexpr int kGapTiles = 4;

// Even a sequence with no keys takes a place, since its output has to be written.
INFINI_OPS_HOST_DEVICE int TilesFor(int num_keys) {
  return attention::Max(CeilDiv(num_keys, kTileKeys), 1);
}

// One worker's run of tiles.
struct Share {
  int64_t begin;
  int64_t size;
  int64_t sequence;        // No earlier one reaches into the run.
  int64_t sequence_begin;  // Where that one starts.
};

// Every warp works this out for itself, which needs no barrier.
__device__ __forceinline__ Share FindShare(const Attention::Args& args, int worker,
                                           int num_workers, int min_tiles) {
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int64_t per_lane = CeilDiv<int64_t>(args.batch, kWarpSize);
  const int64_t past_last = attention::Min((lane + 1) * per_lane, args.batch);
  int64_t own = 0;
#pragma unroll 1
  for (int64_t index = lane * per_lane; index < past_last; ++index) {
    const attention::KeyRange keys = args.VisibleKeys(args.Resolve(index));
    own += TilesFor(keys.end - keys.begin) + kGapTiles;
  }

  int64_t end = own;
  int distance = 1;
#pragma unroll 1
  for (; distance < attention::Min<int64_t>(args.batch, kWarpSize); distance *= 2) {
    const int64_t before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  const int64_t total = __shfl_sync(kAllLanes, end, distance - 1) - kGapTiles;

  Share share;
  share.size = attention::Max<int64_t>(CeilDiv<int64_t>(total, num_workers), min_tiles);
  share.begin = worker * share.size;
  const int first = __ffs(static_cast<int>(__ballot_sync(kAllLanes, end > share.begin))) - 1;
  share.sequence = share.begin < total ? first * per_lane : args.batch;
  share.sequence_begin = __shfl_sync(kAllLanes, end - own, first);
  return share;
}

}  // namespace infini::ops::gpu::decode
