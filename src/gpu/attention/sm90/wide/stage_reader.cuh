#pragma once

// A consumer's side of the ring of keys and values in the Hopper kernel for wide heads.

#include <cstdint>

#include "gpu/attention/sm90/wide/pipeline.cuh"
#include "gpu/base/sm80/float8.cuh"

namespace infini::ops::gpu::wide {

template <typename T>
class StageReader {
 public:
  __device__ StageReader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  // Waits until the next stage can be multiplied. Both consumers call, since they share its
  // widening.
  __device__ __forceinline__ void Await() const {
    shared_.ring.full[cursor_.stage].Wait(cursor_.parity);
    if (params_.HasFloat8()) {
      if (params_.args.kv_dtype == DataType::kFloat8E4M3) {
        Widen<DataType::kFloat8E4M3>();
      } else {
        Widen<DataType::kFloat8E5M2>();
      }
      FenceProxyAsync();
      BarSync(kStageWidened, kConsumerThreads);
    } else if (!params_.uses_tma) {
      FenceProxyAsync();
    }
  }

  __device__ Rows& rows() const { return shared_.stages[cursor_.stage]; }

  // A stage is refilled by both blocks of a cluster, so each must hear that it is free.
  __device__ __forceinline__ void Release() {
    Mbarrier& empty = shared_.ring.empty[cursor_.stage];
    if (params_.plan.cluster_size == 1) {
      empty.Arrive();
    } else if (Lane() < 2) {
      empty.ArriveInBlock(Lane());
    }
    cursor_.Advance(kStages);
  }

  // From a block's keys to its values.
  __device__ __forceinline__ void LeaveKeys() {
    if (!params_.shares_stages) Release();
  }

  __device__ __forceinline__ void AwaitValues() const {
    if (!params_.shares_stages) Await();
  }

 private:
  // In place: 16 lanes turn a row of each box of fp8 into the same row of two boxes.
  template <DataType kFormat>
  __device__ __forceinline__ void Widen() const {
    constexpr int kBoxes = CeilDiv(Rows::kBoxes, 2), kRowLanes = 16;
    constexpr RowFormat kBytes{1, kMaxKeyDims};
    const int lane = Lane() % kRowLanes;
    const auto first_row = static_cast<int>(threadIdx.x % kConsumerThreads / kRowLanes);
    const int from = (lane / 2 ^ first_row % 8) * 2 + lane % 2, to = lane % 8 ^ first_row % 8;
#pragma unroll 1
    for (int row = first_row; row < kBlockKeys; row += kConsumerThreads / kRowLanes) {
      uint2 bytes[kBoxes];
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        bytes[box] = reinterpret_cast<const uint2*>(rows().rows[kBytes.PlaceOf(box)][row])[from];
      }
      __syncwarp();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const auto [low, high] = bytes[box];
        if (2 * box + lane / 8 >= Rows::kBoxes) break;
        rows().rows[2 * box + lane / 8][row][to] = {
            WidenFloat8Pair<T>(low, kFormat), WidenFloat8Pair<T>(low >> 16, kFormat),
            WidenFloat8Pair<T>(high, kFormat), WidenFloat8Pair<T>(high >> 16, kFormat)};
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  RingCursor cursor_;
};

}  // namespace infini::ops::gpu::wide
