#pragma once

// What the `mma.sync` prefill kernel learns of a mask before and after it applies it to a block.

#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/attention/sm80/tile/schedule.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// What a mask does to a block of scores. Most blocks of most masks are not mixed.
enum class MaskEffect { kNone, kHidesAll, kMixed };

// The bits that any, and that all, of some elements of a mask have.
struct SharedBits {
  __device__ __forceinline__ void Add(uint32_t bits) {
    in_any |= bits;
    in_all &= bits;
  }

  uint32_t in_any = 0;
  uint32_t in_all = ~0U;
};

// `row` is aligned to 16 bytes.
template <int kKeys, typename Bits>
__device__ __forceinline__ SharedBits SurveyRow(const Bits* row) {
  static_assert(kKeys * sizeof(Bits) % sizeof(uint4) == 0);
  SharedBits found;
#pragma unroll 4
  for (int i = 0; i < kKeys * sizeof(Bits) / sizeof(uint4); ++i) {
    const uint4 words = reinterpret_cast<const uint4*>(row)[i];
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) found.Add(word);
  }
#pragma unroll
  for (int shift = 16; shift >= 8 * sizeof(Bits); shift /= 2) {
    found.in_any |= found.in_any >> shift;
    found.in_all &= found.in_all >> shift;
  }
  return found;
}

// `Bits` is as wide as an element. In a whole, aligned block a lane reads one query's row.
// Otherwise lanes read along the rows, which costs an eighth of reading in the accumulators'
// layout.
template <int kQueries, int kKeys, typename Bits>
__device__ __forceinline__ MaskEffect SurveyMaskOf(const Attention::Args& args,
                                                   const attention::Sequence& sequence, Strip rows,
                                                   int first_key, Bits visible, Bits hidden) {
  static_assert(kQueries <= 32 && kKeys <= 64);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int64_t stride = args.mask.token_stride;
  const int first_query = min(rows.first_query, sequence.num_queries - 1);
  const int queries = stride == 0 ? 1 : min(kQueries, sequence.num_queries - first_query);
  const int keys = min(kKeys, sequence.num_keys - first_key);
  const Bits* const row =
      args.mask.Row<const Bits>(sequence.index, first_query, rows.head) + first_key;
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(row) | stride * sizeof(Bits);
  SharedBits found;
  if (keys == kKeys && offsets % sizeof(uint4) == 0) {
    found = SurveyRow<kKeys>(row + min(lane, queries - 1) * stride);
  } else {
    const Bits* const columns[2] = {row + min(lane, keys - 1), row + min(lane + 32, keys - 1)};
#pragma unroll 16
    for (int query = 0; query < queries; ++query) {
      for (const Bits* const column : columns) found.Add(column[query * stride]);
    }
  }
  const auto all_are = [&](Bits bits) {
    return __all_sync(kAllLanes, static_cast<Bits>(found.in_any) == bits &&
                                     static_cast<Bits>(found.in_all) == bits);
  };
  if (all_are(visible)) return MaskEffect::kNone;
  return all_are(hidden) ? MaskEffect::kHidesAll : MaskEffect::kMixed;
}

template <typename T, int kQueries, int kKeys>
__device__ __forceinline__ MaskEffect SurveyMask(const Attention::Args& args,
                                                 const attention::Sequence& sequence, Strip rows,
                                                 int first_key) {
  const auto survey = [&](auto visible, auto hidden) {
    return SurveyMaskOf<kQueries, kKeys>(args, sequence, rows, first_key, visible, hidden);
  };
  if (args.mask.data == nullptr) return MaskEffect::kNone;
  if (args.mask_dtype == DataType::kBool) return survey(uint8_t{1}, uint8_t{0});
  if (args.mask_dtype == DataType::kFloat32) return survey(0U, __float_as_uint(-INFINITY));
  return survey(uint16_t{0}, FromFloat<T>(-INFINITY).bits);
}

// Which of a lane's columns any of the warp's queries sees. The values of the others are left out
// of the product: padding may hold NaN, which a weight of 0 does not hide.
class SeenColumns {
 public:
  static SeenColumns __device__ All() { return SeenColumns(~0U); }

  template <int kRowTiles, int kCount>
  static __device__ __forceinline__ SeenColumns In(const float (&scores)[kRowTiles][kCount]) {
    static_assert(kCount / 2 <= 32);
    uint32_t bits = 0;
#pragma unroll
    for (int column = 0; column < kCount / 2; ++column) {
      const int i = column / 2 * 4 + column % 2;
      bool seen = false;
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        seen |= (scores[m][i] != -INFINITY) | (scores[m][i + 2] != -INFINITY);
      }
      if (seen) bits |= 1U << column;
    }
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(kAllLanes, bits, lanes);
    return SeenColumns(bits);
  }

  // The bits to keep of the lane's pair of values among the 8 keys from `key` on.
  __device__ __forceinline__ uint32_t PairMask(int key) const {
    const uint32_t pair = bits_ >> key / 4;
    return ((pair & 1) != 0 ? 0xffffU : 0) | ((pair & 2) != 0 ? 0xffff0000U : 0);
  }

 private:
  __device__ explicit SeenColumns(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

}  // namespace infini::ops::gpu::prefill
