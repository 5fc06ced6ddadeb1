// Attention with `mma.sync` for heads wider than 256, for sm_80 and later.
//
// Two warps share 16 rows. Each keeps half of the queries' columns in registers, and they add their
// products through shared memory. Both then weigh the scores, and each multiplies them by its half
// of the values. Two stages of 32 keys fit the 99 KB that every such GPU offers.

#include <cstdint>

#include "gpu/attention/sm80/prefill/row_copier.cuh"
#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/attention/sm80/wide/output.cuh"
#include "gpu/attention/sm80/wide/score.cuh"
#include "gpu/base/launch.h"
#include "gpu/base/sm80/ptx.cuh"

namespace infini::ops::gpu::wide {
namespace {

constexpr int kThreads = 256;
constexpr int kStageKeys = 32;
constexpr int kScores = kStageKeys / 2;  // Of a lane.
constexpr int kHalfKeyDims = kMaxKeyDims / 2;

template <typename T>
struct MmaShared {
  alignas(16) prefill::PaddedRow<T, kMaxKeyDims> stages[2][kStageKeys];
  float products[kScores][kThreads];
  Piece piece;
};

template <typename T>
class MmaTile {
 public:
  __device__ __forceinline__ MmaTile(const Call& call, MmaShared<T>& shared)
      : call_(call), args_(call.args), shared_(shared), piece_(shared.piece) {}

  __device__ __forceinline__ void Run() {
    const RowTile tile(call_.plan);
    const bool has_rows = tile.At(call_.plan, first_row()).query < piece_.band.num_queries;
    const attention::KeyRange common =
        prefill::CommonKeys(args_, piece_.band, 0, piece_.band.num_queries - 1);
    const float scale = attention::ScaleOf(args_, tile.kv_head);
    Locate(piece_.first_key);
    Copy(args_.k, args_.head_dim);
    LoadQueries();
#pragma unroll 1
    for (int key = piece_.first_key; key < piece_.end_key(); key += kStageKeys) {
      float scores[kScores] = {};
      if (call_.shares_stages) Locate(key + kStageKeys);
      uint32_t stage =
          call_.shares_stages ? Turn(args_.k, args_.head_dim) : Turn(args_.v, args_.value_dim);
      if (!call_.shares_stages) Locate(key + kStageKeys);
      if (has_rows) MultiplyKeys(scores, stage);
      if (call_.shares_stages) {
        __syncthreads();
      } else {
        stage = Turn(args_.k, args_.head_dim);
      }
      if (!has_rows) continue;
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] += shared_.products[i][threadIdx.x ^ kWarpSize];
      Score<T>(scores, call_, piece_, first_row(), key, common, scale);
      if (softmax_.Prepare(scores, call_.temperature)) softmax_.Rescale(sums_);
      softmax_.Weigh(scores, call_.temperature);
      MultiplyValues(scores, stage);
    }
    CpAsyncWait<0>();
    const bool has_bad_page = __syncthreads_or(met_bad_page_) != 0;
    const auto state_of = [&](int row) {
      return has_bad_page ? SoftmaxState::OfBadRow() : softmax_.State(row, call_.temperature);
    };
    StoreHalf<T>(call_, piece_, first_row(), half(), sums_, {state_of(0), state_of(1)});
  }

 private:
  using Row = prefill::PaddedRow<T, kMaxKeyDims>;
  using Copier = prefill::RowCopier<T, kMaxKeyDims, kStageKeys, kThreads>;

  __device__ static int first_row() { return static_cast<int>(threadIdx.x / (2 * kWarpSize) * 16); }
  __device__ static int half() { return static_cast<int>(threadIdx.x / kWarpSize % 2); }

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [query, head] =
          RowTile(call_.plan).At(call_.plan, first_row() + prefill::LaneRow(row));
      const int first_dim = half() * kHalfKeyDims + prefill::LaneColumn();
      const int dims_left = query < piece_.band.num_queries ? args_.head_dim - first_dim : 0;
      const T* const source =
          args_.q.template Row<T>(piece_.band.index, piece_.band.first_query + query, head) +
          first_dim;
#pragma unroll
      for (int dim = 0; dim < kHalfKeyDims; dim += 8) {
        queries_[dim / 16][row + dim % 16 / 4] =
            dim < dims_left ? *reinterpret_cast<const uint32_t*>(source + dim) : 0;
      }
    }
  }

  // Finds the one row of a stage that this thread helps to copy.
  __device__ __forceinline__ void Locate(int first_key) {
    const int key = first_key + static_cast<int>(threadIdx.x / (kThreads / kStageKeys));
    entry_ = -1;
    if (key >= piece_.end_key()) return;
    const attention::KeyPlace place = args_.Locate(piece_.band, key);
    call_.guard.Report(place.bad);
    met_bad_page_ |= static_cast<bool>(place.bad);
    if (!place.bad) entry_ = static_cast<int>(place.entry);
    token_ = static_cast<int>(place.token);
  }

  __device__ __forceinline__ void Copy(const attention::Operand& cache, int dims) {
    const int64_t offset = cache.Offset(entry_, token_, RowTile(call_.plan).kv_head);
    const auto rows_of = [&](int bytes) {
      return [&, bytes](int /*row*/) -> const void* {
        return entry_ < 0 ? nullptr : static_cast<const char*>(cache.data) + offset * bytes;
      };
    };
    if (args_.kv_dtype == args_.dtype) {
      Copier(shared_.stages[filling_]).template Start<2>(dims, rows_of(2));
    } else {
      Copier(shared_.stages[filling_]).template Start<1>(dims, rows_of(1));
    }
  }

  // Waits for the stage that is filling, gives its address, and starts to fill the other.
  __device__ __forceinline__ uint32_t Turn(const attention::Operand& next, int dims) {
    Row* const full = shared_.stages[filling_];
    CpAsyncWait<0>();
    if (args_.kv_dtype != args_.dtype) Copier(full).Widen(args_.kv_dtype);
    __syncthreads();
    filling_ ^= 1;
    Copy(next, dims);
    return SharedAddress(full);
  }

  __device__ __forceinline__ void MultiplyKeys(float (&scores)[kScores], uint32_t keys) const {
    keys += OffsetBytes(Lane() / 16 * 8 + Lane() % 8, half() * kHalfKeyDims + Lane() / 8 % 2 * 8);
#pragma unroll
    for (int dim = 0; dim < kHalfKeyDims; dim += 16) {
#pragma unroll
      for (int key = 0; key < kStageKeys; key += 16) {
        uint32_t k[4];
        LdMatrix(k, keys + OffsetBytes(key, dim));
        Mma<T>(scores + key / 2, queries_[dim / 16], k[0], k[1]);
        Mma<T>(scores + key / 2 + 4, queries_[dim / 16], k[2], k[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) shared_.products[i][threadIdx.x] = scores[i];
  }

  __device__ __forceinline__ void MultiplyValues(const float (&weights)[kScores], uint32_t values) {
    values += OffsetBytes(Lane() % 16, half() * kHalfDims + Lane() / 16 * 8);
#pragma unroll
    for (int key = 0; key < kStageKeys; key += 16) {
      uint32_t p[4];
      prefill::PackWeights<T>(p, weights + key / 2);
#pragma unroll
      for (int dim = 0; dim < kHalfDims; dim += 16) {
        uint32_t v[4];
        LdMatrixTrans(v, values + OffsetBytes(key, dim));
        Mma<T>(sums_ + dim / 2, p, v[0], v[1]);
        Mma<T>(sums_ + dim / 2 + 4, p, v[2], v[3]);
      }
    }
  }

  __device__ static constexpr uint32_t OffsetBytes(int row, int column) {
    return row * sizeof(Row) + column * sizeof(T);
  }

  const Call& call_;
  const Attention::Args& args_;
  MmaShared<T>& shared_;
  const Piece& piece_;
  int filling_ = 0;
  int entry_ = -1;  // Negative for a row of zeros.
  int token_ = 0;
  bool met_bad_page_ = false;
  prefill::RunningSoftmax softmax_;
  uint32_t queries_[kHalfKeyDims / 16][4];
  float sums_[kHalfDims / 2] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) MmaWideKernel(const __grid_constant__ Call call) {
  auto& shared = *DynamicSharedMemory<MmaShared<T>>();
  AllowNextKernel();
  WaitForPreviousKernel();
  DealPieces(call.args, call.plan, call.splits, call.guard, [&](const Piece& piece) {
    if (RowTile(call.plan).At(call.plan, 0).query >= piece.band.num_queries) return;
    if (threadIdx.x == 0) shared.piece = piece;
    __syncthreads();
    MmaTile<T>(call, shared).Run();
    __syncthreads();
  });
}

bool MmaWideAttention(const Context& context, const Attention::Args& args) {
  if (!Accepts(args)) return false;
  Call call(context, args);
  Run(context, call, [&](dim3 grid) {
    DispatchHalfFloat(args.dtype, [&](auto zero) {
      using T = decltype(zero);
      Launch(context, MmaWideKernel<T>, {grid, kThreads, sizeof(MmaShared<T>)}, call);
    });
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, MmaWideAttention, Level::kSm80, kFeatures, /*priority=*/9);

}  // namespace
}  // namespace infini::ops::gpu::wide
