#pragma once

// The arithmetic of the decode kernel: one warp, 16 query rows, 16 keys at a time.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/attention/sm80/decode/loader.cuh"
#include "gpu/attention/softmax_state.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/sm80/float8.cuh"
#include "gpu/base/sm80/ptx.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::decode {

constexpr int kTileRows = 16;

// A warp's rows, which are (query, head) pairs within one KV head. In the fragments of `Mma`, lane
// `4 * g + t` has rows `g` and `g + 8`: its two "halves".
struct Column {
  __device__ Column(const Attention::Args& args, int number) : kv_head(number % args.num_kv_heads) {
    const int first_row = number / args.num_kv_heads * kTileRows;
    const int group_size = args.group_size();
    first_query = first_row / group_size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + static_cast<int>(threadIdx.x / 4) + 8 * half;
      queries[half] = row / group_size;
      heads[half] = kv_head * group_size + row % group_size;
    }
  }

  int kv_head;
  int first_query;
  int queries[2];
  int heads[2];
};

// The running softmax of a column in one sequence. Rows past the last query repeat that query.
template <typename T, int kElementBytes, int kDim>
class QueryRows {
 public:
  using Layout = TileLayout<kElementBytes, kDim>;

  __device__ QueryRows(const Attention::Args& args, const attention::Sequence& sequence,
                       const Column& column)
      : args_(args),
        sequence_(sequence),
        column_(column),
        scale_(kIsFp8 ? attention::ScaleOf(args, column.kv_head) : args.scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible_[half] = args.VisibleKeys(sequence, Query(half));
      softmax_[half] = SoftmaxState::Empty();
      LoadQuery(half);
    }
  }

  // Adds the tile in `stage`, which starts at `first_key`.
  __device__ void Attend(char* stage, int first_key, bool has_extras) {
    Scores scores;
    WithFormat([&](auto format) { MultiplyByKeys<decltype(format)::value>(stage, scores); });
    if (has_extras) AddExtras(stage, first_key, scores);
    uint32_t p[4];
    UpdateSoftmax(scores, first_key, p);
    if constexpr (kNarrowsWeights) {
      if (HasSmallWeight(scores)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) p[i] = PackPair<T>(scores[2 * i], scores[2 * i + 1]);
        return WithFormat(
            [&](auto format) { MultiplyByValues<T, decltype(format)::value>(stage, p); });
      }
    }
    WithFormat([&](auto format) { MultiplyByValues<Weight, decltype(format)::value>(stage, p); });
  }

  // Ends the walk. The whole warp calls.
  __device__ void Finish(bool is_bad) {
#pragma unroll
    for (SoftmaxState& state : softmax_) {
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, 1);
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, 2);
      if (is_bad) state = SoftmaxState::OfBadRow();
    }
  }

  __device__ void WritePart(const SplitResults& splits, int part) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (column_.queries[half] >= sequence_.num_queries) continue;
      const int row = splits.RowOf(part, column_.queries[half], column_.heads[half]);
      if (t_ == 0) splits.softmax(row) = softmax_[half];
      auto* pairs = reinterpret_cast<float2*>(splits.quads(row));
      ForEachPair(half, [&](int pair, float first, float second) {
        pairs[pair] = {first, second};
      });
    }
  }

  __device__ void WriteOutput() const {
    const float v_scale = kIsFp8 ? args_.v_scale.At(0, column_.kv_head, 1.0F) : 1.0F;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (column_.queries[half] >= sequence_.num_queries) continue;
      const int64_t token = sequence_.first_query + column_.queries[half];
      const int head = column_.heads[half];
      const FinishedRow row(softmax_[half], args_.sinks.At(head), v_scale);
      if (t_ == 0 && args_.lse.data != nullptr) {
        *args_.lse.Row<float>(sequence_.index, token, head) = row.LogSumExp();
      }
      auto* pairs = reinterpret_cast<uint32_t*>(args_.out.Row<T>(sequence_.index, token, head));
      ForEachPair(half, [&](int pair, float first, float second) {
        if (2 * pair >= args_.value_dim) return;
        pairs[pair] = row.is_empty() ? 0 : PackPair<T>(row.Output(first), row.Output(second));
      });
    }
  }

 private:
  // Score `i` of a lane is in half `i / 2 % 2`, at `KeyOf(i)`: two fragments of 8 keys each.
  using Scores = float[8];
  // fp8 widens to fp16 in one instruction and to bf16 in four, so its weights are fp16. That lacks
  // bf16's range: for bf16 queries the weights are kept as large as fp16 allows, and a tile in
  // which one is still too small takes the slower way.
  using Weight = std::conditional_t<kElementBytes == 1, Half, T>;

  static constexpr bool kIsFp8 = kElementBytes == 1;
  static constexpr int kStepsPerChunk = Layout::kChunkDims / 4;
  static constexpr bool kNarrowsWeights = !std::is_same_v<Weight, T>;
  static constexpr float kLogOfLargestWeight = 11.0F;
  static constexpr float kSmallestWeight = 0x1p-14F;

  // Calls `body` with the format of an fp8 cache, as a constant.
  template <typename Body>
  __device__ __forceinline__ void WithFormat(const Body& body) const {
    if (kIsFp8 && args_.kv_dtype == DataType::kFloat8E5M2) {
      body(std::integral_constant<DataType, DataType::kFloat8E5M2>());
    } else {
      body(std::integral_constant<DataType, DataType::kFloat8E4M3>());
    }
  }

  __device__ int KeyOf(int i) const { return 8 * (i / 4) + 2 * t_ + i % 2; }

  __device__ int Query(int half) const {
    return attention::Min(column_.queries[half], sequence_.num_queries - 1);
  }

  __device__ bool IsVisible(int first_key, int i) const {
    const attention::KeyRange& keys = visible_[i / 2 % 2];
    return static_cast<unsigned>(first_key + KeyOf(i) - keys.begin) <
           static_cast<unsigned>(keys.end - keys.begin);
  }

  // Calls `visit(pair, first, second)` on this lane's outputs `2 * pair` and `2 * pair + 1`.
  template <typename Visit>
  __device__ void ForEachPair(int half, const Visit& visit) const {
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      if constexpr (kIsFp8) {
        const int i = 2 * half + n % 2;
        visit(n / 2 * 8 + 2 * t_ + n % 2, outputs_[n / 2 * 2][i], outputs_[n / 2 * 2 + 1][i]);
      } else {
        visit(4 * n + t_, outputs_[n][2 * half], outputs_[n][2 * half + 1]);
      }
    }
  }

  // A dot product may take its terms in any order. Lane `t` takes whole chunks `t`, `t + 4`, ... of
  // K, and the same dimensions of Q, so that both come in loads of 16 bytes.
  __device__ void LoadQuery(int half) {
    const int64_t token = sequence_.first_query + Query(half);
    const int64_t row = args_.q.Offset(sequence_.index, token, column_.heads[half]);
#pragma unroll
    for (int step = 0; step < kDim / 16; step += 2) {
      const int chunk = step / kStepsPerChunk * 4 + t_;
      const int dim = chunk * Layout::kChunkDims + step % kStepsPerChunk * 4;
      const uint4 pairs = dim < args_.head_dim ? LoadQueryPairs(row + dim) : uint4{};
      q_[step][half] = pairs.x;
      q_[step][half + 2] = pairs.y;
      q_[step + 1][half] = pairs.z;
      q_[step + 1][half + 2] = pairs.w;
    }
  }

  __device__ uint4 LoadQueryPairs(int64_t offset) const {
    if (kIsFp8 && args_.HasFloat8Queries()) {
      const auto bytes =
          *reinterpret_cast<const uint2*>(static_cast<const char*>(args_.q.data) + offset);
      const auto widen = [&](uint32_t bits) { return WidenFloat8Pair<T>(bits, args_.q_dtype); };
      return {widen(bytes.x), widen(bytes.x >> 16), widen(bytes.y), widen(bytes.y >> 16)};
    }
    return *reinterpret_cast<const uint4*>(static_cast<const T*>(args_.q.data) + offset);
  }

  template <DataType kFormat>
  __device__ void MultiplyByKeys(const char* stage, Scores& scores) const {
    Scores sums[2] = {};  // Two chains of dependent products, each half as long.
#pragma unroll
    for (int i = 0; i < Layout::kChunks / 4; ++i) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const uint4 chunk = *reinterpret_cast<const uint4*>(stage + Layout::Offset(g_, 4 * i + t_) +
                                                            8 * group * Layout::kRowBytes);
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int step = 0; step < kStepsPerChunk; ++step) {
          const auto& q = q_[i * kStepsPerChunk + step];
          float* sum = &sums[step % 2][4 * group];
          if constexpr (kIsFp8) {
            Mma<T>(sum, q, WidenFloat8Pair<T>(words[step], kFormat),
                   WidenFloat8Pair<T>(words[step] >> 16, kFormat));
          } else {
            Mma<T>(sum, q, words[2 * step], words[2 * step + 1]);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = (sums[0][i] + sums[1][i]) * scale_;
  }

  __device__ void AddExtras(char* stage, int first_key, Scores& scores) const {
    const auto slope_of = [&](int i) {
      return args_.alibi_slopes.At(sequence_.index, column_.heads[i / 2 % 2], 0.0F);
    };
    const auto distance_of = [&](int i) {
      return static_cast<float>(Query(i / 2 % 2) + sequence_.diagonal - first_key - KeyOf(i));
    };
    // `MultiplyByKeys` has applied the scale.
    attention::ApplyScore<AttentionMath>(scores, args_, 1.0F, slope_of, distance_of);
    if (args_.mask.data == nullptr) return;
    if (args_.mask_dtype == DataType::kBool) {
      AddMask<uint8_t>(first_key, scores);
    } else if (args_.mask_dtype == DataType::kFloat32) {
      AddMask<float>(first_key, scores);
    } else {
      AddMask<T>(first_key, scores);
    }
    ClearHiddenValues(stage, scores);
  }

  template <typename Mask>
  __device__ void AddMask(int first_key, Scores& scores) const {
    Mask entries[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 2 % 2;
      const Mask* row =
          args_.mask.Row<const Mask>(sequence_.index, Query(half), column_.heads[half]);
      if (IsVisible(first_key, i)) entries[i] = row[(first_key + KeyOf(i)) * args_.mask.dim_stride];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = attention::Masked(scores[i], entries[i]);
  }

  // A value that the mask hides from every row may be NaN, which a weight of zero would not remove.
  __device__ void ClearHiddenValues(char* stage, const Scores& scores) const {
#pragma unroll
    for (const int i : {0, 1, 4, 5}) {
      const bool is_seen = scores[i] != -INFINITY || scores[i + 2] != -INFINITY;
      if ((__ballot_sync(kAllLanes, is_seen) & 0x11111111U << t_) != 0) continue;
      auto* row = reinterpret_cast<uint4*>(stage + (kTileKeys + KeyOf(i)) * Layout::kRowBytes);
#pragma unroll
      for (int chunk = 0; chunk < Layout::kChunks; chunk += 8) row[chunk + g_] = {};
    }
    __syncwarp();
  }

  // Turns the scores into weights, and rounds those into `p`.
  __device__ void UpdateSoftmax(Scores& scores, int first_key, uint32_t (&p)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = IsVisible(first_key, i) ? scores[i] : -INFINITY;
    float rescales[2];
    bool has_grown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const low = &scores[2 * half];
      float* const high = low + 4;
      const float old_max = softmax_[half].max;
      float max = fmaxf(fmaxf(low[0], low[1]), fmaxf(high[0], high[1]));
      // Rounding up keeps the weights of huge scores within fp16 too.
      if constexpr (kNarrowsWeights) max = __fadd_ru(max, -kLogOfLargestWeight);
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 1));
      max = fmaxf(fmaxf(max, old_max), __shfl_xor_sync(kAllLanes, max, 2));
      has_grown |= max != old_max && old_max != -INFINITY;

      SoftmaxState raised{max, 0.0F};
      rescales[half] = raised.WeightOf(old_max);
#pragma unroll
      for (float* score : {low, low + 1, high, high + 1}) *score = raised.WeightOf(*score);
      raised.sum = softmax_[half].sum * rescales[half] + ((low[0] + low[1]) + (high[0] + high[1]));
      softmax_[half] = raised;
      p[half] = PackPair<Weight>(low[0], low[1]);
      p[half + 2] = PackPair<Weight>(high[0], high[1]);
    }
    if (!__any_sync(kAllLanes, has_grown)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) outputs_[i / 4][i % 4] *= rescales[i / 2 % 2];
  }

  // Whether any lane has a weight that is not normal in fp16. A hidden key's counts.
  __device__ static bool HasSmallWeight(const Scores& weights) {
    // Floats that are not negative compare as integers, which have a three-way minimum.
    int least = __float_as_int(kSmallestWeight);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      least = __vimin3_s32(least, __float_as_int(weights[i]), __float_as_int(weights[i + 1]));
    }
    return __any_sync(kAllLanes, least < __float_as_int(kSmallestWeight));
  }

  // `p` holds pairs of `Element`.
  template <typename Element, DataType kFormat>
  __device__ void MultiplyByValues(const char* stage, const uint32_t (&p)[4]) {
    const uint32_t lane = threadIdx.x;
#pragma unroll
    for (int first_chunk = 0; first_chunk < Layout::kChunks; first_chunk += 2) {
      uint32_t v[4];  // Keys 0 to 7 and 8 to 15 of one chunk, then of the next.
      LdMatrixTrans(v, SharedAddress(stage) + first_chunk / 8 * 8 * kChunkBytes +
                           Layout::Offset(kTileKeys + lane % 16, first_chunk % 8 + lane / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int chunk = first_chunk + i;
        if constexpr (kIsFp8) {
          // The transpose moved pairs of bytes. Sort them into an even and an odd dimension.
          const uint32_t low = __byte_perm(v[2 * i], 0, 0x3120);
          const uint32_t high = __byte_perm(v[2 * i + 1], 0, 0x3120);
          const auto widen = [](uint32_t bits) { return WidenFloat8Pair<Element>(bits, kFormat); };
          Mma<Element>(outputs_[2 * chunk], p, widen(low), widen(high));
          Mma<Element>(outputs_[2 * chunk + 1], p, widen(low >> 16), widen(high >> 16));
        } else {
          Mma<Element>(outputs_[chunk], p, v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }

  const Attention::Args& args_;
  const attention::Sequence& sequence_;
  const Column& column_;
  const float scale_;
  const int g_ = static_cast<int>(threadIdx.x / 4);
  const int t_ = static_cast<int>(threadIdx.x % 4);
  attention::KeyRange visible_[2];
  SoftmaxState softmax_[2];  // The sums cover only this lane's keys until `Finish`.
  uint32_t q_[kDim / 16][4];
  float outputs_[kDim / 8][4] = {};
};

}  // namespace infini::ops::gpu::decode
