// Prefill attention in bf16 on the AMX tiles.

#include "cpu/attention/driver.h"
#include "cpu/product/tile_unit.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// See `ManyRows`. A word is two bf16 that follow one another along the sum: two elements of a
// head in queries and keys, and two keys in values and weights.
class PairUnit {
 public:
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

  void PackQuery(const void* row, float* words) const { CopyHead(row, args_.head_dim, words); }

  void LoadTile(const char* const* keys, const char* const* values, int count) const {
    const int padded = RoundUp(count, kKeyStep);
    for (int i = 0; i < padded; ++i) {
      CopyHead(keys[std::min(i, count - 1)], i < count ? args_.head_dim : 0,
               &keys_[i * key_stride_]);
    }
    const auto value_at = [&](int key, int column) {
      const int lanes = key < count ? std::clamp(args_.value_dim - column, 0, kLanes) : 0;
      const auto* row = reinterpret_cast<const BFloat16*>(values[std::min(key, count - 1)]);
      return BitCast<BitVector>(LoadPartial(row + column, lanes));
    };
    for (int first = 0; first < padded; first += kKeyStep) {
      for (int column = 0; column < sum_lines(); column += kLanes) {
        BitVector square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          square[i] = value_at(first + 2 * i, column) >> 16 | value_at(first + 2 * i + 1, column);
        }
        Transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          Store(&values_[(column + i) * kValueStride + first / 2], BitCast<Vector>(square[i]));
        }
      }
    }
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
  void CopyHead(const void* row, int size, float* words) const {
    for (int64_t word = 0; word < query_words(); word += kLanes) {
      const int64_t count = std::clamp<int64_t>(size - 2 * word, 0, int64_t{2} * kLanes);
      const auto mask = static_cast<__mmask32>((uint64_t{1} << count) - 1);
      const __m512i pairs =
          _mm512_maskz_loadu_epi16(mask, static_cast<const BFloat16*>(row) + 2 * word);
      Store(words + word, BitCast<Vector>(pairs));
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
      int64_t{args.max_queries} * args.group_size() <= kFewRows) {
    return false;
  }
  RunAttention<PairUnit>(args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Attention, AttendOnTiles,
                      Features(DataType::kBFloat16, attention::kAddressing, attention::kScoring,
                               attention::kMasks, attention::kFinishing));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
