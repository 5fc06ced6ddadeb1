// Products with packed weights in integers, where `quantize_input` allows it. The weights' values
// are exact, and the input is rounded to int8 with a scale for each 32.

#include "cpu/base/kernel.h"
#include "cpu/product/driver.h"
#include "cpu/product/packed/group_dots.h"

// Without an instruction that multiplies bytes, floats are faster.
#if defined(INFINI_OPS_BYTE_DOTS) || defined(__AVX2__)

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename Decoder>
using DotsFor = GroupDots<Decoder::kGroupColumns / kQuadColumns, Decoder::kLargest>;

// The form of the rows that a decoder's values are multiplied by, or `void` if it has none.
template <typename Decoder, typename = void>
struct RunFor : TypeTag<void> {};
template <typename Decoder>
struct RunFor<Decoder, std::void_t<decltype(Decoder::kLargest)>>
    : TypeTag<typename DotsFor<Decoder>::Run> {};

template <typename RowRun>
class IntegerUnit {
 public:
  using Run = RowRun;

  template <typename Decoder>
  static constexpr bool kTakes = std::is_same_v<typename RunFor<Decoder>::Type, Run>;

  static constexpr int kMaxRows = 128;

  static void Prepare(FloatRuns& values, int count, Run* runs, int64_t step) {
    if constexpr (std::is_same_v<Run, QuantizedRun>) {
      QuantizeRuns(values, count, runs, step);
    } else {
      QuantizedRun narrow[kLanes];
      QuantizeRuns(values, count, narrow, 1);
      for (int i = 0; i < count; ++i) runs[i * step] = Run(narrow[i]);
    }
  }

  template <typename Decoder>
  INFINI_OPS_SIMD_INLINE static void MultiplyOne(const WeightRun<Decoder>& weights, const Run& run,
                                                 float* sums) {
#pragma GCC unroll 2
    for (int first = 0; first < kSlices; first += DotsFor<Decoder>::kVectors) {
      Slices<Decoder>{weights, first}.template Add<1>(&run, sums, 0);
    }
  }

  template <typename Decoder>
  INFINI_OPS_SIMD_INLINE static void Multiply(const WeightRun<Decoder>& weights,
                                              const RunRows<Run>& rows) {
    using Dots = DotsFor<Decoder>;
#pragma GCC unroll 1
    for (int first = 0; first < kSlices; first += Dots::kVectors) {
      const Slices<Decoder> slices{weights, first};
      RunRows<Run> rest = rows;
      if (rest.count >= kLeastPanelRows) {
        PanelValues<Decoder> values;
        slices.Decode(values);
        rest = rows.template InSteps<Dots::kRows>(Slices<Decoder, true>{weights, first, &values});
      }
      rest.template InSteps<2, 1>(slices);
    }
  }

 private:
  // For fewer, storing the decoded values takes longer than decoding them again.
  static constexpr int kLeastPanelRows = 4;

  template <typename Decoder>
  using PanelValues = BitVector[kRunQuads][DotsFor<Decoder>::kVectors][DotsFor<Decoder>::kParts];

  // The slices of a run that are multiplied at once. Their values come from a panel that was
  // decoded before, or else are decoded as they are needed.
  template <typename Decoder, bool kHasPanel = false>
  struct Slices {
    using Dots = DotsFor<Decoder>;
    static constexpr int kGroups = WeightRun<Decoder>::kGroups;

    INFINI_OPS_SIMD_INLINE BitVector operator()(int vector, int quad, int part) const {
      if constexpr (kHasPanel) return (*panel)[quad][vector][part];
      return Dots::Part(Decoder::Values(weights.Quad(first + vector, quad)), part);
    }

    INFINI_OPS_SIMD_INLINE void Decode(PanelValues<Decoder>& values) const {
#pragma GCC unroll 8
      for (int quad = 0; quad < kRunQuads; ++quad) {
#pragma GCC unroll 4
        for (int j = 0; j < Dots::kVectors * Dots::kParts; ++j) {
          const int vector = j / Dots::kParts, part = j % Dots::kParts;
          values[quad][vector][part] = (*this)(vector, quad, part);
        }
      }
      // Where they do not fit the registers, GCC would otherwise copy them about the stack.
      if constexpr (kLanes == 8) asm("" : "+m"(values));
    }

    template <int kRows>
    INFINI_OPS_SIMD_INLINE void Add(const Run* runs, float* sums, int64_t stride) const {
      Vector products[kRows][Dots::kVectors];
#pragma GCC unroll 2
      for (int group = 0; group < kGroups; ++group) {
        IntVector dots[kRows][Dots::kVectors];
        Dots::Dot(*this, runs, group * kRunQuads / kGroups, dots);
        ScaleAndOffset scales[Dots::kVectors];
#pragma GCC unroll 2
        for (int v = 0; v < Dots::kVectors; ++v) scales[v] = weights.Scales(first + v, group);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          Vector sum = Broadcast(runs[i].sum);
          if constexpr (kGroups == 2) sum = Broadcast(runs[i].half_sums[group]);
          const Vector scale = Broadcast(runs[i].scale);
#pragma GCC unroll 2
          for (int v = 0; v < Dots::kVectors; ++v) {
            Vector& product = products[i][v];
            product = group == 0 ? scales[v].offset * sum : Fma(scales[v].offset, sum, product);
            product = Fma(ToFloats(dots[i][v]), scales[v].scale, product);
            float* const target = sums + i * stride + (first + v) * kLanes;
            if (group == kGroups - 1) Store(target, Fma(product, scale, Load(target)));
          }
        }
      }
    }

    const WeightRun<Decoder>& weights;
    int first;
    const PanelValues<Decoder>* panel = nullptr;
  };
};

Method ChooseMethod(const Product::Args& args) {
  return VisitTile(args.b.format.layout, [&](auto tile) -> Method {
    using Run = typename RunFor<DecoderFor<TypeOf<decltype(tile)>>>::Type;
    if constexpr (!std::is_void_v<Run>) return ResidentWeights<IntegerUnit<Run>>::Get(args);
    return {};
  });
}

bool MultiplyPackedInIntegers(const Context& /*context*/, const Product::Args& args) {
  if (!args.b.format || !args.may_quantize_input) return false;
  RunProduct(&ChooseMethod, args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyPackedInIntegers,
                      Features(kFloats, kIntegerLayouts, kDrivenFeatures), /*priority=*/4);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL

#endif
