// Products of two int8 factors on the vector units.

#include "cpu/base/kernel.h"
#include "cpu/base/simd/bytes.h"
#include "cpu/product/blocked.h"
#include "cpu/product/driver.h"
#include "cpu/product/streaming.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

#if defined(INFINI_OPS_BYTE_DOTS)

// `DotBytes` needs one operand unsigned, so 128 is added to the bytes of the first or the second.
// Each sum is then too large by 128 times the sum of the other operand's line.
template <bool kRaisesFirst>
struct RaisedQuads : Int8Quads {
  INFINI_OPS_SIMD_INLINE static Vector Dot(BitVector x, BitVector y, Vector sums) {
    return BitCast<Vector>(DotBytes((kRaisesFirst ? x : y) ^ EachByte(128), kRaisesFirst ? y : x,
                                    BitCast<IntVector>(sums)));
  }
};

// Takes that excess off the `count` sums of a line, and off their padding up to a whole vector.
INFINI_OPS_SIMD_INLINE void TakeOffExcess(const int8_t* line, int64_t depth, float* sums,
                                          int64_t count) {
  constexpr int kStep = kLanes * Int8Quads::kPerWord;
  IntVector parts{};
  for (int64_t d = 0; d < depth; d += kStep) {
    const BitVector words = Int8Quads::Along(line + d, 1, Taken(depth - d, kStep));
    parts = DotBytes(BitVector{} + EachByte(128), words, parts);
  }
  const auto excess = BitCast<uint32_t>(Reduce<Int8Quads::Add>(BitCast<Vector>(parts)));
  for (int64_t j = 0; j < count; j += kLanes) {
    Store(sums + j, BitCast<Vector>(BitCast<BitVector>(Load(sums + j)) - excess));
  }
}

// The lanes are raised, once for all lines of the panel.
struct Unit : VectorUnit<RaisedQuads<true>> {
  template <int kVectors>
  static void Multiply(const PanelProduct& product, PanelPrefetcher& prefetcher) {
    VectorUnit::Multiply<kVectors>(product, prefetcher);
    for (int i = 0; i < kPanelLines; ++i) {
      TakeOffExcess(reinterpret_cast<const int8_t*>(product.x + i * product.x_stride),
                    RoundUp<int64_t>(product.num_words, kLanes) * Words::kPerWord,
                    product.sums + i * product.sums_stride, kVectors * kLanes);
    }
  }
};

// The weights are raised, so that only the few rows need summing.
using StreamedWords = RaisedQuads<false>;

void MultiplyFewRows(const Factor& x, const Factor& y, int64_t depth, float* sums, int64_t stride) {
  DotProducts<StreamedWords>::Get(depth).multiply(x, y, depth, sums, stride);
  for (int64_t i = 0; i < x.count; ++i) {
    TakeOffExcess(x.At<int8_t>(i, 0), depth, sums + i * stride, y.count);
  }
}

Method ForFewRows(int64_t depth) {
  Method method = DotProducts<StreamedWords>::Get(depth);
  method.multiply = MultiplyFewRows;
  return method;
}

#else

using Unit = VectorUnit<Int8Pairs>;
using StreamedWords = Int8Pairs;

Method ForFewRows(int64_t depth) { return DotProducts<StreamedWords>::Get(depth); }

#endif

Method ChooseMethod(const Product::Args& args) {
  return SuitsDotProducts<StreamedWords>(args) ? ForFewRows(args.k) : BlockedFor<Unit>(args);
}

bool MultiplyInt8WithVectors(const Context& /*context*/, const Product::Args& args) {
  RunProduct(&ChooseMethod, args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyInt8WithVectors, Features(DataType::kInt8));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
