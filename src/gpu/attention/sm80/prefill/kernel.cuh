#pragma once

// Prefill attention with `mma.sync`, for sm_80 and later. A block takes one tile at a time, and
// each of its warps one strip. Shared memory holds the queries and one block each of keys and
// values: the values arrive during the scores, and the next keys during the output.

#include <cstdint>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/prefill/mask_survey.cuh"
#include "gpu/attention/sm80/prefill/row_copier.cuh"
#include "gpu/attention/sm80/tile/output.cuh"
#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/score.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/sm80/ptx.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

template <typename Shape>
struct MmaParams {
  Attention::Args args;
  Schedule<Shape::kWarpQueries> schedule;
  Temperature temperature;
  IndexGuard guard;
  NanAlarm* alarm;  // Null unless `CanLeakHiddenNans`.
};

template <typename T, typename Shape>
struct MmaShared {
  using Row = PaddedRow<T, Shape::kDim>;

  alignas(16) Row q[Shape::kWarps][Shape::kWarpQueries];
  Row k[Shape::kBlockKeys];
  Row v[Shape::kBlockKeys];
  // Where the rows of a block come from, or null for zeros. Those of the values are read while the
  // next are written.
  const void* k_sources[Shape::kBlockKeys];
  const void* v_sources[2][Shape::kBlockKeys];
  Tile tile;
  Cursor cursor;
  bool has_tile;
};

// Without `kPlain` it takes everything that `IsPlain` rules out.
template <typename T, typename Shape, bool kPlain>
class MmaTile {
 public:
  __device__ __forceinline__ MmaTile(const MmaParams<Shape>& params, MmaShared<T, Shape>& shared)
      : params_(params),
        args_(params.args),
        shared_(shared),
        tile_(shared.tile),
        strip_(params.schedule.StripOf(shared.tile, threadIdx.x / 32)) {}

  __device__ __forceinline__ void Run() {
    const attention::Sequence& sequence = tile_.sequence;
    const int last_query = strip_.first_query + Shape::kWarpQueries - 1;
    const attention::KeyRange common = CommonKeys(args_, sequence, strip_.first_query, last_query);

    CopyQueries();
    Locate(tile_.keys.begin, 0);
    __syncthreads();
    CopyBlock(shared_.k, args_.head_dim, shared_.k_sources);
    int parity = 0;
    for (int key = tile_.keys.begin; key < tile_.keys.end; key += kBlockKeys, parity ^= 1) {
      float scores[kRowTiles][kBlockKeys / 2] = {};
      MaskEffect mask = MaskEffect::kNone;
      if constexpr (!kPlain) {
        mask = SurveyMask<T, Shape::kWarpQueries, kBlockKeys>(args_, sequence, strip_, key);
      }
      AwaitBlock(shared_.k);
      CopyBlock(shared_.v, args_.value_dim, shared_.v_sources[parity]);
      Locate(key + kBlockKeys, parity ^ 1);
      if (mask != MaskEffect::kHidesAll) MultiplyKeys(scores);
      AwaitBlock(shared_.v);
      if (key + kBlockKeys < tile_.keys.end)
        CopyBlock(shared_.k, args_.head_dim, shared_.k_sources);
      if (mask == MaskEffect::kHidesAll) continue;
      const bool masked = mask == MaskEffect::kMixed;
      Adjust(scores, key, common, masked);
      const SeenColumns seen = masked ? SeenColumns::In(scores) : SeenColumns::All();
      Weigh(scores);
      MultiplyValues(scores, seen);
    }
    Finish();
    CpAsyncWait<0>();
    __syncthreads();
  }

 private:
  static constexpr int kBlockKeys = Shape::kBlockKeys;
  static constexpr int kRowTiles = Shape::kWarpQueries / 16;
  static_assert(kBlockKeys <= 32 * Shape::kWarps);
  using Row = PaddedRow<T, Shape::kDim>;
  using BlockCopier = RowCopier<T, Shape::kDim, kBlockKeys, 32 * Shape::kWarps>;
  using Scores = float[kRowTiles][kBlockKeys / 2];

  __device__ __forceinline__ LaneRows RowTile(int m) const {
    const int first = strip_.first_query + 16 * m;
    return {{{first + LaneRow(0), strip_.head}, {first + LaneRow(1), strip_.head}}};
  }

  __device__ __forceinline__ bool IsFloat8() const {
    return !kPlain && args_.kv_dtype != args_.dtype;
  }

  // One thread finds each key of the block, so that pages cost the copies nothing.
  __device__ __forceinline__ void Locate(int first_key, int parity) {
    if (threadIdx.x >= kBlockKeys) return;
    const int key = first_key + threadIdx.x;
    const void* k = nullptr;
    const void* v = nullptr;
    if (key < tile_.keys.end) {
      const attention::KeyPlace place = args_.Locate(tile_.sequence, key);
      if (place.bad) {
        params_.guard.Report(place.bad);
        shared_.tile.has_bad_page = true;
      } else {
        const auto row_in = [&](const attention::Operand& cache) {
          const int64_t offset = cache.Offset(place.entry, place.token, tile_.kv_head);
          return static_cast<const char*>(cache.data) + offset * (IsFloat8() ? 1 : 2);
        };
        k = row_in(args_.k);
        v = row_in(args_.v);
      }
    }
    shared_.k_sources[threadIdx.x] = k;
    shared_.v_sources[parity][threadIdx.x] = v;
  }

  __device__ __forceinline__ void CopyQueries() {
    const attention::Sequence& sequence = tile_.sequence;
    const T* const first = args_.q.template Row<T>(
        sequence.index, sequence.first_query + strip_.first_query, strip_.head);
    const int queries = sequence.num_queries - strip_.first_query;
    RowCopier<T, Shape::kDim, Shape::kWarpQueries, 32>(shared_.q[threadIdx.x / 32])
        .template Start<2>(args_.head_dim, [&](int row) -> const void* {
          return row < queries ? first + row * args_.q.token_stride : nullptr;
        });
  }

  __device__ __forceinline__ void CopyBlock(Row* rows, int dim, const void* const* sources) const {
    const auto source = [&](int row) { return sources[row]; };
    if (IsFloat8()) {
      BlockCopier(rows).template Start<1>(dim, source);
    } else {
      BlockCopier(rows).template Start<2>(dim, source);
    }
  }

  // Also shows that every warp is done with the other block.
  __device__ __forceinline__ void AwaitBlock(Row* rows) const {
    CpAsyncWait<0>();
    if (IsFloat8()) BlockCopier(rows).Widen(args_.kv_dtype);
    __syncthreads();
  }

  __device__ __forceinline__ void MultiplyKeys(Scores& scores) const {
    const int lane = threadIdx.x % 32;
    const uint32_t q_lane = SharedAddress(&shared_.q[threadIdx.x / 32][lane % 16][lane / 16 * 8]);
    const uint32_t k_lane = SharedAddress(&shared_.k[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
#pragma unroll
    for (int column = 0; column < Shape::kDim; column += 16) {
      uint32_t q[kRowTiles][4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) LdMatrix(q[m], q_lane + OffsetBytes(16 * m, column));
#pragma unroll
      for (int key = 0; key < kBlockKeys; key += 16) {
        uint32_t k[4];
        LdMatrix(k, k_lane + OffsetBytes(key, column));
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          Mma<T>(scores[m] + key / 2, q[m], k[0], k[1]);
          Mma<T>(scores[m] + key / 2 + 4, q[m], k[2], k[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void Adjust(Scores& scores, int key, attention::KeyRange common,
                                         bool masked) const {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if constexpr (!kPlain) {
        ScoreProducts<AttentionMath>(scores[m], args_, tile_.sequence, RowTile(m), key,
                                     attention::ScaleOf(args_, tile_.kv_head));
      }
      if (masked) ApplyMask<T>(scores[m], args_, tile_.sequence, RowTile(m), key);
      HideInvisible(scores[m], args_, tile_.sequence, RowTile(m), key, common);
    }
  }

  __device__ __forceinline__ void Weigh(Scores& scores) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (softmax_[m].Prepare(scores[m], params_.temperature)) softmax_[m].Rescale(output_[m]);
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) softmax_[m].Weigh(scores[m], params_.temperature);
  }

  __device__ __forceinline__ void MultiplyValues(const Scores& weights, SeenColumns seen) {
    const int lane = threadIdx.x % 32;
    const uint32_t v_lane = SharedAddress(&shared_.v[lane % 16][lane / 16 * 8]);
#pragma unroll
    for (int key = 0; key < kBlockKeys; key += 16) {
      uint32_t p[kRowTiles][4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) PackWeights<T>(p[m], weights[m] + key / 2);
#pragma unroll
      for (int column = 0; column < Shape::kDim; column += 16) {
        uint32_t v[4];
        LdMatrixTrans(v, v_lane + OffsetBytes(key, column));
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] &= seen.PairMask(key + i % 2 * 8);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          Mma<T>(output_[m] + column / 2, p[m], v[0], v[1]);
          Mma<T>(output_[m] + column / 2 + 4, p[m], v[2], v[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void Finish() {
    const float value_scale = kPlain ? 1 : args_.v_scale.At(0, tile_.kv_head, 1);
    const float sink = args_.sinks.At(strip_.head);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const LaneRows rows = RowTile(m);
      float factors[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const SoftmaxState state = softmax_[m].State(row, params_.temperature);
        factors[row] = FinishRow(args_, tile_, rows.at[row], state, sink, value_scale);
      }
      StoreRows<T>(args_, tile_.sequence, rows, factors, output_[m]);
      if (params_.alarm != nullptr && (HasNan(output_[m], 0) || HasNan(output_[m], 1))) {
        params_.alarm->is_raised = 1;
      }
    }
  }

  __device__ static constexpr uint32_t OffsetBytes(int row, int column) {
    return row * sizeof(Row) + column * sizeof(T);
  }

  const MmaParams<Shape>& params_;
  const Attention::Args& args_;
  MmaShared<T, Shape>& shared_;
  const Tile& tile_;
  const Strip strip_;
  RunningSoftmax softmax_[kRowTiles];
  float output_[kRowTiles][Shape::kDim / 2] = {};
};

template <typename T, typename Shape, bool kPlain>
__global__ void __launch_bounds__(32 * Shape::kWarps, Shape::kBlocksPerSm)
    MmaPrefillKernel(const __grid_constant__ MmaParams<Shape> params) {
  extern __shared__ __align__(16) char mma_shared[];
  auto& shared = *reinterpret_cast<MmaShared<T, Shape>*>(mma_shared);
  AllowNextKernel();
  WaitForPreviousKernel();
  for (int ticket = blockIdx.x;; ticket += gridDim.x) {
    if (threadIdx.x < 32) {
      Cursor cursor = ticket == blockIdx.x ? Cursor{} : shared.cursor;
      const bool found =
          params.schedule.Find(params.args, params.guard, ticket, cursor, shared.tile);
      __syncwarp();
      if (threadIdx.x == 0) {
        shared.cursor = cursor;
        shared.has_tile = found;
      }
    }
    __syncthreads();
    if (!shared.has_tile) return;
    MmaTile<T, Shape, kPlain>(params, shared).Run();
  }
}

}  // namespace infini::ops::gpu::prefill
