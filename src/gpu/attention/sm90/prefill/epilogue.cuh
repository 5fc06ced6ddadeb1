#pragma once

// How a warp of the Hopper prefill kernel ends its 16 rows of a tile: in `out` and `lse`, or if the
// tile is split, in its part.

#include "gpu/attention/sm80/tile/output.cuh"
#include "gpu/attention/sm90/prefill/params.cuh"
#include "gpu/attention/sm90/prefill/redo.cuh"
#include "gpu/base/sm90/ptx.cuh"

namespace infini::ops::gpu::prefill {

// `first_row` is the warp's, within the block.
__device__ __forceinline__ LaneRows LaneRowsOf(const Tiling& tiling, const HopperTile& tile,
                                               int first_row) {
  const int row = first_row + ReadLane() / 4;
  return {{tiling.RowAt(tile, row), tiling.RowAt(tile, row + 8)}};
}

// It keeps only two registers between its steps, since the next tile's softmax runs there.
template <typename Config>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const HopperParams& params, const HopperTile& tile,
                                      int first_row)
      : params_(params), args_(params.args), tile_(tile), first_row_(first_row) {}

  __device__ __forceinline__ void FinishSoftmax(const RunningSoftmax& softmax) {
    const Temperature temperature =
        (Config::kWidensValues ? tile_.scoring : params_.scoring).temperature;
    const SoftmaxState states[2] = {softmax.State(0, temperature), softmax.State(1, temperature)};
    if (Uniform(tile_.parts) > 1) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        factors_[row] = 1;
        const SoftmaxState state = tile_.has_bad_page ? SoftmaxState::OfBadRow() : states[row];
        if (LaneColumn() == 0) params_.parts.softmax(PartRow(row)) = state;
      }
      return;
    }
    const float value_scale = Config::kWidensValues ? args_.v_scale.At(0, tile_.kv_head, 1) : 1;
    LaneRows rows = {};
    if (args_.lse.data != nullptr || args_.sinks.data != nullptr) {
      rows = LaneRowsOf(params_.tiling, tile_, first_row_);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sink = args_.sinks.At(rows.at[row].head);
      factors_[row] = FinishRow(args_, tile_, rows.at[row], states[row], sink, value_scale);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void Store(float (&output)[kCount]) const {
    const attention::Sequence& sequence = tile_.sequence;
    const LaneRows rows = LaneRowsOf(params_.tiling, tile_, first_row_);
    if (Uniform(tile_.parts) > 1) {
      StorePart(rows, output);
    } else if (!Config::kWidensValues || args_.dtype == DataType::kFloat16) {
      StoreRows<typename Config::Value>(args_, sequence, rows, factors_, output);
    } else {
      StoreRows<BFloat16>(args_, sequence, rows, factors_, output);
    }
    if (!params_.redoes_nans) return;
    unsigned with_nans = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (HasNan(output, row) && rows.at[row].query < sequence.num_queries) {
        with_nans |= 1U << (ReadLane() / 4 + 8 * row);
      }
    }
    if (__builtin_expect(__any_sync(kAllLanes, with_nans != 0), 0)) Redo(with_nans);
  }

 private:
  __device__ __forceinline__ int PartRow(int row) const {
    return params_.parts.FirstRow(tile_, blockIdx.x) + first_row_ + ReadLane() / 4 + 8 * row;
  }

  template <int kCount>
  __device__ __forceinline__ void StorePart(LaneRows rows, const float (&output)[kCount]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (rows.at[row].query >= tile_.sequence.num_queries) continue;
      float* const sums = params_.parts.quads(PartRow(row))->values + LaneColumn();
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) {
        *reinterpret_cast<float2*>(sums + ColumnOf(i)) = {output[i], output[i + 1]};
      }
    }
  }

  __device__ __forceinline__ void Redo(unsigned lane_rows) const {
    if (Uniform(tile_.has_bad_page)) return;
    __syncwarp();  // Other lanes have written what this one overwrites.
#pragma unroll 1
    for (unsigned rows = __reduce_or_sync(kAllLanes, lane_rows); rows != 0; rows &= rows - 1) {
      RowRedo<Config>(params_, tile_, first_row_ + __ffs(static_cast<int>(rows)) - 1).Run();
    }
  }

  const HopperParams& params_;
  const Attention::Args& args_;
  const HopperTile& tile_;
  const int first_row_;
  float factors_[2];
};

}  // namespace infini::ops::gpu::prefill
