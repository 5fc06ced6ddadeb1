// Element-wise work on fp16, bf16 and fp32.

#include <type_traits>

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/simd.h"
#include "cpu/base/simd/unzip.h"
#include "cpu/base/streaming_stores.h"
#include "cpu/elementwise/activation.h"
#include "primitives/elementwise/element_functions.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Out of line: the strided loop is rare, and every function has one.
template <typename T>
[[gnu::noinline]] Vector LoadAny(const T* source, int64_t stride, int count) {
  return stride == 0 ? Broadcast(ToFloat(*source)) : LoadStrided(source, stride, count);
}

template <typename T>
[[gnu::noinline]] void StoreAny(T* target, int64_t stride, Vector v, int count) {
  StoreStrided(target, stride, v, count);
}

// Without an instruction that narrows to bf16, its even and odd elements are quicker to take apart
// and put together than its halves.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
template <typename In, typename Out>
constexpr bool kMapsPairs = false;
#else
template <typename In, typename Out>
constexpr bool kMapsPairs = std::is_same_v<In, BFloat16>&& std::is_same_v<Out, BFloat16>;
#endif

template <typename In, typename Out>
constexpr int kStep = kMapsPairs<In, Out> ? 2 * kLanes : kLanes;

// Maps `kStep` contiguous elements.
template <bool kStreams, typename In, typename Out, typename Function>
INFINI_OPS_SIMD_INLINE void MapStep(Out* out, const In* input, const In* other,
                                    const Function& function) {
  if constexpr (kMapsPairs<In, Out>) {
    Vector x[2], y[2];
    LoadPair(input, x);
    LoadPair(other, y);
    const BitVector words = NarrowPair(function(x[0], y[0]), function(x[1], y[1]));
    if constexpr (kStreams) return StreamBytes<sizeof(words)>(out, &words);
    __builtin_memcpy(static_cast<void*>(out), &words, sizeof(words));
  } else if constexpr (kStreams) {
    Stream(out, function(Load(input), Load(other)));
  } else {
    Store(out, function(Load(input), Load(other)));
  }
}

// Maps the start of a contiguous run, up to the end of its last whole line. Gives that size.
template <int kInputs, typename In, typename Out, typename Function>
[[gnu::noinline, gnu::flatten]] int64_t StreamLines(Out* out, const In* input, const In* other,
                                                    int64_t size, const Function function) {
  constexpr int64_t kPerLine = kCacheLineBytes / sizeof(Out);
  constexpr int64_t kAhead = kReadAheadBytes / sizeof(In);
  const int64_t head = BytesToLine(out) / int64_t{sizeof(Out)};
  for (int64_t i = 0; i < head; i += kLanes) {
    const int count = head - i < kLanes ? static_cast<int>(head - i) : kLanes;
    StoreAny(out + i, 1, function(Load(input + i), Load(other + i)), count);
  }
  int64_t i = head;
  for (; i + kPerLine <= size; i += kPerLine) {
    __builtin_prefetch(input + i + kAhead, 0, 2);
    if constexpr (kInputs == 2) __builtin_prefetch(other + i + kAhead, 0, 2);
#pragma GCC unroll 2
    for (int64_t j = i; j < i + kPerLine; j += kStep<In, Out>) {
      MapStep<true>(out + j, input + j, other + j, function);
    }
  }
  FinishStreaming();
  return i;
}

// Loads two vectors' worth, as the even elements and the odd ones.
template <typename T>
INFINI_OPS_SIMD_INLINE Unzipped LoadAlternating(const T* source) {
  Vector pair[2];
  LoadPair(source, pair);
  if constexpr (std::is_same_v<T, BFloat16>) return {pair[0], pair[1]};
  return Unzip(pair[0], pair[1]);
}

// `kMayAlternate` adds a loop for inputs that are the even and the odd elements of one row.
template <typename In, typename Out, int kInputs, bool kMayAlternate = false, typename Function>
[[gnu::flatten]] void MapRun(const ElementRun& run, const Function function) {
  Out* const out = run.Start<Out>(kOutElement);
  const In* const input = run.Start<In>(kInputElement);
  const In* const other = run.Start<In>(kOtherElement);
  const int64_t size = run.size;
  int64_t i = 0;
  if (run.IsContiguous()) {
    if (run.streams) i = StreamLines<kInputs>(out, input, other, size, function);
    for (; i + kStep<In, Out> <= size; i += kStep<In, Out>) {
      MapStep<false>(out + i, input + i, other + i, function);
    }
  }
  const auto [out_stride, input_stride, other_stride] = run.strides;
  if constexpr (kMayAlternate) {
    if (out_stride == 1 && input_stride == 2 && other_stride == 2 && other == input + 1) {
      for (; i + kLanes <= size; i += kLanes) {
        Prefetch(input, 2 * i + kReadAheadBytes / int64_t{sizeof(In)});
        const auto [even, odd] = LoadAlternating(input + 2 * i);
        Store(out + i, function(even, odd));
      }
    }
  }
  for (; i < size; i += kLanes) {
    const int count = size - i < kLanes ? static_cast<int>(size - i) : kLanes;
    const Vector x = LoadAny(input + i * input_stride, input_stride, count);
    const Vector y = kInputs == 1 ? x : LoadAny(other + i * other_stride, other_stride, count);
    StoreAny(out + i * out_stride, out_stride, function(x, y), count);
  }
}

template <int kInputs, bool kMayAlternate = false, typename Function>
void Map(const MapElements::Args& args, int64_t cost, const Function& function) {
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    using T = decltype(zero);
    ForEachRun(args.out, args.input, args.other, cost,
               [&](const ElementRun& run) { MapRun<T, T, kInputs, kMayAlternate>(run, function); });
  });
}

template <Activation kActivation>
void MapActivated(const MapElements::Args& args) {
  Map<1>(args, kActivation == Activation::kRelu ? kCheapElement : kCostlyElement,
         [gate = args.gate](Vector x, Vector) { return Activate<kActivation>(gate, x); });
}

template <Activation kActivation>
void MapGated(const MapElements::Args& args) {
  constexpr bool kMayAlternate = kActivation == Activation::kSiluClamp;  // As `"swigluoai"`.
  Map<2, kMayAlternate>(args, 2 * kCostlyElement, [gate = args.gate](Vector g, Vector u) {
    return ApplyGate<kActivation>(gate, g, u);
  });
}

bool MapVectors(const Context& /*context*/, const MapElements::Args& args) {
  const Vector alpha = Broadcast(static_cast<float>(args.alpha.real));
  using Function = MapElements::Function;
  switch (args.function) {
    case Function::kAdd:
      Map<2>(args, kCheapElement, [alpha](Vector x, Vector y) { return Fma(alpha, y, x); });
      break;
    case Function::kMul:
      Map<2>(args, kCheapElement, [](Vector x, Vector y) { return x * y; });
      break;
    case Function::kActivate:
      DispatchActivation(args.gate.activation,
                         [&](auto activation) { MapActivated<decltype(activation)::value>(args); });
      break;
    case Function::kGate:
      DispatchActivation(args.gate.activation,
                         [&](auto activation) { MapGated<decltype(activation)::value>(args); });
      break;
  }
  return true;
}

INFINI_OPS_CPU_KERNEL(MapElements, MapVectors, element::kFloatMaps, /*priority=*/3);

bool ConvertVectors(const Context& /*context*/, const ConvertElements::Args& args) {
  const DataType from = args.input.dtype(), to = args.out.dtype();
  if (from == to) return false;
  DispatchFloat(from, [&](auto input_zero) {
    DispatchFloat(to, [&](auto out_zero) {
      using In = decltype(input_zero);
      using Out = decltype(out_zero);
      if constexpr (!std::is_same_v<In, Out>) {
        ForEachRun(args.out, args.input, args.input, kCheapElement, [](const ElementRun& run) {
          MapRun<In, Out, 1>(run, [](Vector x, Vector) { return x; });
        });
      }
    });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(ConvertElements, ConvertVectors, kFloats, /*priority=*/1);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
