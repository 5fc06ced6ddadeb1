// Products of many rows of bf16 with packed weights, which are decoded to bf16 a block at a time
// for the blocked method on AMX.

#include "cpu/base/kernel.h"
#include "cpu/product/driver.h"
#include "cpu/product/packed/strips.h"
#include "cpu/product/tile_unit.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// The words of a product whose factor in the lanes is packed.
struct DecodedPairs : BFloat16Pairs {};

// Writes runs of weights as `PackLanes` does.
struct PairWriter {
  template <typename Decoder>
  static constexpr bool kTakes = true;

  template <typename Decoder>
  [[gnu::flatten]] static void Visit(const TileVisit& visit, const PairWriter& writer) {
    uint32_t* const strip = writer.packed + visit.line / kLanes * writer.strip_stride;
    const int64_t first_run = visit.run;
    visit.ForEachRun<Decoder>([&](const WeightRun<Decoder>& weights) {
      Write(weights, strip + (first_run + weights.run) * kRunColumns / 2 * kLanes);
    });
  }

  template <typename Decoder>
  INFINI_OPS_SIMD_INLINE static void Write(const WeightRun<Decoder>& weights, uint32_t* words) {
    // Lane `i` takes element `i` of each half of the converted vector.
    const auto interleave = BitCast<__m512i>(LaneIndex() * 0x10001 + (kLanes << 16));
#pragma GCC unroll 8
    for (int quad = 0; quad < kRunQuads; ++quad) {
      Vector decoded[kQuadColumns];
      weights.Decode(/*slice=*/0, quad, decoded);
#pragma GCC unroll 2
      for (int i = 0; i < kQuadColumns; i += 2, words += kLanes) {
        const auto halves = BitCast<__m512i>(_mm512_cvtne2ps_pbh(decoded[i + 1], decoded[i]));
        StoreWords(words, BitCast<BitVector>(_mm512_permutexvar_epi16(interleave, halves)));
      }
    }
  }

  uint32_t* packed;
  int64_t strip_stride;
};

}  // namespace

template <>
void PackLanes<DecodedPairs>(const Factor& factor, int64_t depth, uint32_t* packed,
                             int64_t group_stride) {
  VisitTiles({factor, 0, depth}, ReadAhead{}, PairWriter{packed, group_stride});
}

namespace {

// Of a group, on average. For fewer, the vector units of a Xeon are faster.
constexpr int64_t kLeastRows = 6;
constexpr int64_t kLeastRowsBesideIntegers = 32;
// On a Xeon, 128 lines are 1.2 times as fast as 256 for 128 rows, and as fast for 512.
constexpr int64_t kMaxRows = 512;
constexpr int64_t kMaxLines = 128;

Method ChooseMethod(const Product::Args& /*args*/) {
  static constexpr Method kBlocked = Blocked<TileUnit<DecodedPairs>>::Straight();
  Method method = kBlocked;
  method.multiply = MultiplyAnyLines<kBlocked.multiply>;
  method.limits.max_m = kMaxRows;
  method.limits.max_n = kMaxLines;
  return method;
}

int64_t GroupsWithRows(const Product::Args& args) {
  const Groups& groups = args.groups;
  int64_t count = 0;
  for (int64_t group = 0; groups.is_ragged && group < groups.count; ++group) {
    count += groups.End(group, args.m) > groups.End(group - 1, args.m) ? 1 : 0;
  }
  return count > 0 ? count : 1;
}

bool MultiplyPackedWithTiles(const Context& /*context*/, const Product::Args& args) {
  const int64_t least_rows = args.may_quantize_input ? kLeastRowsBesideIntegers : kLeastRows;
  if (!args.b.format || args.m < least_rows * GroupsWithRows(args)) return false;
  RunProduct(&ChooseMethod, args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyPackedWithTiles,
                      Features(DataType::kBFloat16, kDecoderLayouts, kDrivenFeatures),
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
