// Attention with fp32 multiply-adds, for every dtype and option.

#include "cpu/attention/driver.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// See `ManyRows`. A tile's keys and values are widened to fp32 and used where they then lie.
class FloatUnit {
 public:
  // With `kLines`, as many sums as the registers hold.
  static constexpr int kVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
  static constexpr int kLines = 4;

  static constexpr int kFewRows = 24;
  static constexpr int kBlockRows = kVectors * kLanes;
  static constexpr int kTileKeys = 64;
  static constexpr int kKeyStep = kLines;

  explicit FloatUnit(const Attention::Args& args)
      : args_(args),
        key_stride_(query_words() + kPadding),
        value_stride_(KeysHoldValues(args) ? key_stride_ : sum_lines() + kPadding),
        keys_(kTileKeys * key_stride_),
        own_values_(KeysHoldValues(args) ? 0 : kTileKeys * value_stride_),
        values_(KeysHoldValues(args) ? keys_.data() : own_values_.data()) {}

  int query_words() const { return RoundUp(args_.head_dim, kLanes); }
  int sum_lines() const { return RoundUp(args_.value_dim, kLanes); }

  void PackQuery(const void* row, float* words) const {
    WidenRow(row, args_.q_dtype, args_.q.dim_stride, args_.head_dim, words);
  }

  void LoadTile(const char* const* keys, const char* const* values, int count) const {
    for (int i = 0; i < count; ++i) {
      WidenRow(keys[i], args_.kv_dtype, args_.k.dim_stride, args_.head_dim,
               &keys_[i * key_stride_]);
      if (values_ == keys_.data()) continue;
      WidenRow(values[i], args_.kv_dtype, args_.v.dim_stride, args_.value_dim,
               &values_[i * value_stride_]);
    }
    const int padding = RoundUp(count, kKeyStep) - count;
    std::fill_n(&keys_[count * key_stride_], padding * key_stride_, 0.0F);
    std::fill_n(&values_[count * value_stride_], padding * value_stride_, 0.0F);
  }

  void MultiplyKeys(const float* queries, int begin, int end, float* scores) const {
    for (int64_t key = begin; key < end; key += kLines) {
      Multiply<false>(&keys_[key * key_stride_], key_stride_, 1, queries, args_.head_dim,
                      scores + key * kBlockRows);
    }
  }

  static Vector StoreWeights(float* scores, int64_t key, Vector even, Vector odd) {
    even = Exp(even);
    odd = Exp(odd);
    Store(scores + key * kBlockRows, even);
    Store(scores + (key + 1) * kBlockRows, odd);
    return even + odd;
  }

  void AddValues(const float* weights, int64_t begin, int64_t end, float* sums) const {
    for (int64_t column = 0; column < args_.value_dim; column += kLines) {
      Multiply<true>(&values_[begin * value_stride_ + column], 1, value_stride_,
                     weights + begin * kBlockRows, end - begin, sums + column * kBlockRows);
    }
  }

 private:
  // Rows a power of two apart would share a few sets of the L1 cache.
  static constexpr int kPadding = 16;

  // `c[line] = sum over i of a[line, i] * b[i]`, where `b[i]` and `c[line]` are a block's rows.
  template <bool kAdds>
  INFINI_OPS_SIMD_INLINE static void Multiply(const float* a, int64_t line_stride, int64_t step,
                                              const float* b, int64_t depth, float* c) {
    constexpr int kSums = kLines * kVectors;
    Vector sums[kSums] = {};
    for (int64_t i = 0; i < depth; ++i, a += step, b += kBlockRows) {
#pragma GCC unroll 16
      for (int64_t s = 0; s < kSums; ++s) {
        sums[s] =
            Fma(Broadcast(a[s / kVectors * line_stride]), Load(b + s % kVectors * kLanes), sums[s]);
      }
    }
#pragma GCC unroll 16
    for (int64_t s = 0; s < kSums; ++s) {
      Store(c + s * kLanes, kAdds ? Load(c + s * kLanes) + sums[s] : sums[s]);
    }
  }

  const Attention::Args& args_;
  const int64_t key_stride_;
  const int64_t value_stride_;
  const Scratch<float> keys_;
  const Scratch<float> own_values_;
  float* const values_;
};

bool AttendInFloats(const Context& /*context*/, const Attention::Args& args) {
  RunAttention<FloatUnit>(args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Attention, AttendInFloats,
                      Features(kFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               attention::kMasks, attention::kFinishing,
                               Attention::Feature::kFloat8Queries));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
