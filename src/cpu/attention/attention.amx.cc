// Attention of many rows in bf16 on the AMX tiles. bf16 holds every fp8 number exactly.

#include "cpu/attention/driver.h"
#include "cpu/product/tile_unit.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

constexpr int kPairLanes = 2 * kLanes;

template <typename T>
constexpr T kZeros[attention::kMaxHeadDim] = {};

// 32 elements as bf16, with zeros from element `count` on.
template <typename T>
INFINI_OPS_SIMD_INLINE BitVector LoadPairs(const T* source, int count) {
  const auto mask = static_cast<__mmask32>((uint64_t{1} << std::clamp(count, 0, kPairLanes)) - 1);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return BitCast<BitVector>(_mm512_maskz_loadu_epi16(mask, source));
  } else {
    T bytes[kPairLanes];
    _mm256_storeu_epi8(bytes, _mm256_maskz_loadu_epi8(mask, source));
    return BitCast<BitVector>(
        _mm512_cvtne2ps_pbh(LoadFloat8(bytes + kLanes, 1), LoadFloat8(bytes, 1)));
  }
}

template <typename Body>
void DispatchStored(DataType dtype, const Body& body) {
  if (dtype == DataType::kFloat8E4M3) return body(Float8E4M3{});
  if (dtype == DataType::kFloat8E5M2) return body(Float8E5M2{});
  body(BFloat16{});
}

// See `ManyRows`. A word is two bf16 that follow one another along the sum: two elements of a
// head in queries and keys, and two keys in values and weights.
class PairUnit {
 public:
  // On a Xeon, half a block of rows is 1.2 times as fast on the tiles as on the vector units.
  static constexpr int kFewRows = 15;
  static constexpr int kBlockRows = 2 * kLanes;
  static constexpr int kTileKeys = 128;
  static constexpr int kKeyStep = 2 * kLanes;

  explicit PairUnit(const Attention::Args& args)
      : args_(args),
        key_stride_(query_words() + kLanes),
        keys_(kTileKeys * key_stride_),
        values_(sum_lines() * kValueStride) {}

  int query_words() const { return RoundUp(args_.head_dim, 2 * kLanes) / 2; }
  int sum_lines() const { return RoundUp(args_.value_dim, 2 * kLanes); }

  void PackQuery(const void* row, float* words) const {
    DispatchStored(args_.q_dtype, [&](auto zero) {
      CopyHead(static_cast<const decltype(zero)*>(row), args_.head_dim, words);
    });
  }

  void LoadTile(const char* const* keys, const char* const* values, int count) const {
    DispatchStored(args_.kv_dtype, [&](auto zero) {
      LoadKeys<decltype(zero)>(keys, count);
      LoadValues<decltype(zero)>(values, count);
    });
  }

  void MultiplyKeys(const float* queries, int begin, int end, float* scores) const {
    for (int64_t key = begin; key < end; key += kKeyStep) {
      Multiply<false>(&keys_[key * key_stride_], key_stride_, queries, query_words(),
                      scores + key * kBlockRows);
    }
  }

  // A pair lands on a line of `scores` that has been read already.
  static Vector StoreWeights(float* scores, int64_t key, Vector even, Vector odd) {
    even = QuickExp(even);
    odd = QuickExp(odd);
    const BitVector low = (BitCast<BitVector>(even) + 0x8000U) >> 16;
    const BitVector high = (BitCast<BitVector>(odd) + 0x8000U) & 0xffff0000U;
    Store(scores + key / 2 * kBlockRows, BitCast<Vector>(low | high));
    return even + odd;
  }

  void AddValues(const float* weights, int64_t begin, int64_t end, float* sums) const {
    for (int64_t column = 0; column < sum_lines(); column += kBlockRows) {
      Multiply<true>(&values_[column * kValueStride + begin / 2], kValueStride,
                     weights + begin / 2 * kBlockRows, (end - begin) / 2,
                     sums + column * kBlockRows);
    }
  }

 private:
  static constexpr int64_t kValueStride = kTileKeys / 2 + kLanes;

  // Within 4e-6 near 0, which is enough for bf16 weights and for their log-sum-exp.
  INFINI_OPS_SIMD_INLINE static Vector QuickExp(Vector x) {
    const Vector power = Max(Broadcast(-126.0F), x * kLog2E);
    const Vector fraction = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF);
    const Vector mantissa =
        Polynomial(fraction, 0.01342668F, 0.05224245F, 0.24128022F, 0.69304484F, 1.0F);
    const __mmask16 is_seen = _mm512_cmp_ps_mask(power, Broadcast(-126.0F), _CMP_NLE_UQ);
    return _mm512_maskz_scalef_ps(is_seen, mantissa, power);
  }

  // `size` elements, padded with zeros to `query_words()`.
  template <typename T>
  void CopyHead(const T* row, int size, float* words) const {
    for (int first = 0; first < 2 * query_words(); first += kPairLanes) {
      Store(words + first / 2, BitCast<Vector>(LoadPairs(row + first, size - first)));
    }
  }

  template <typename T>
  void LoadKeys(const char* const* keys, int count) const {
    for (int i = 0; i < RoundUp(count, kKeyStep); ++i) {
      CopyHead(reinterpret_cast<const T*>(keys[std::min(i, count - 1)]),
               i < count ? args_.head_dim : 0, &keys_[i * key_stride_]);
    }
  }

  template <typename T>
  void LoadValues(const char* const* values, int count) const {
    for (int first = 0; first < count; first += kKeyStep) {
      const T* rows[kKeyStep];
      for (int i = 0; i < kKeyStep; ++i) {
        const bool exists = first + i < count;
        rows[i] = exists ? reinterpret_cast<const T*>(values[first + i]) : kZeros<T>;
      }
      for (int column = 0; column < args_.value_dim; column += kPairLanes) {
        TransposeValues(rows, column, args_.value_dim - column,
                        &values_[column * kValueStride + first / 2]);
      }
    }
  }

  // Up to 32 columns of 32 keys. The even columns make one square of words, and the odd another.
  template <typename T>
  static void TransposeValues(const T* const* rows, int column, int width, float* target) {
#pragma GCC unroll 2
    for (int64_t odd = 0; odd < 2; ++odd) {
      BitVector square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        const BitVector low = LoadPairs(rows[2 * i] + column, width);
        const BitVector high = LoadPairs(rows[2 * i + 1] + column, width);
        square[i] = odd != 0 ? low >> 16 | (high & 0xffff0000U) : (low & 0xffffU) | high << 16;
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        Store(target + (2 * i + odd) * kValueStride, BitCast<Vector>(square[i]));
      }
    }
  }

  // `c[line] = sum over i of a[line, i] * b[i]` for 32 lines; `b[i]` and `c[line]` are 32 rows.
  template <bool kAdds>
  static void Multiply(const float* a, int64_t a_stride, const float* b, int64_t words, float* c) {
    constexpr int64_t kLineBytes = int64_t{kBlockRows} * 4;
    float* const lower = c + int64_t{kLanes} * kBlockRows;
    asm volatile("" ::: "memory");  // GCC does not know that tile loads read memory.
    if constexpr (kAdds) {
      _tile_loadd(0, c, kLineBytes);
      _tile_loadd(1, c + kLanes, kLineBytes);
      _tile_loadd(2, lower, kLineBytes);
      _tile_loadd(3, lower + kLanes, kLineBytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int64_t word = 0; word < words; word += kLanes) {
      _tile_loadd(6, b + word * kBlockRows, kLineBytes);
      _tile_stream_loadd(4, a + word, a_stride * 4);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, b + word * kBlockRows + kLanes, kLineBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_stream_loadd(5, a + kLanes * a_stride + word, a_stride * 4);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c, kLineBytes);
    _tile_stored(1, c + kLanes, kLineBytes);
    _tile_stored(2, lower, kLineBytes);
    _tile_stored(3, lower + kLanes, kLineBytes);
    asm volatile("" ::: "memory");
  }

  const TileUnit<BFloat16Pairs> configured_tiles_;
  const Attention::Args& args_;
  const int64_t key_stride_;
  const Scratch<float> keys_;    // `[key][word]`
  const Scratch<float> values_;  // `[column][pair of keys]`
};

bool AttendOnTiles(const Context& /*context*/, const Attention::Args& args) {
  if (args.q.dim_stride != 1 || args.k.dim_stride != 1 || args.v.dim_stride != 1 ||
      int64_t{args.max_queries} * args.group_size() <= PairUnit::kFewRows) {
    return false;
  }
  RunAttention<PairUnit>(args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Attention, AttendOnTiles,
                      Features(DataType::kBFloat16, kFloat8s, attention::kAddressing,
                               attention::kScoring, attention::kMasks, attention::kFinishing,
                               Attention::Feature::kFloat8Queries));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
