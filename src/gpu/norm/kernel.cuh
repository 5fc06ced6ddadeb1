#pragma once

// A group of threads owns a row: part of a warp, or whole warps. A block is `blockDim.y` groups.
// Each thread keeps its share in registers between the sum of squares and the scaling, so a row is
// read once; only what exceeds that share is read again.
//
// The group's size follows from the width alone, so a row's bits do not depend on the batch. With a
// `kFold` of 2, half as many threads make the same sums: each stands for two lanes that are half a
// warp apart, and adds their shares as the first shuffle would have.

#include <type_traits>

#include "gpu/base/reduce.cuh"
#include "gpu/base/row_grid.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/quantize.cuh"
#include "primitives/norm/normalize_rows.h"

namespace infini::ops::gpu::norm {

using Op = NormalizeRows;

inline constexpr int kEarlyBlocks =
    256;  // Only the first can start before the previous kernel ends.
// Rows that prefetch the weight. If all did, they would queue at its lines: 4 µs on an H100.
inline constexpr int kWeightPrefetchers = 4;
inline constexpr unsigned kTermsPerBlock = 64;

// With `kFits`, a row fits the registers and the grid covers the rows. A few rows cost only
// latency, of which the other cases' code would be a good part.
template <typename T, bool kFits>
struct Problem {
  using Index = std::conditional_t<kFits, std::uint32_t, std::int64_t>;

  T* data[4];  // By `Op::Operand`, as are the column strides.
  const T* weight;
  Index vectors;
  float inverse_width;
  float eps;
  float weight_addend;
  std::conditional_t<kFits, RowGrid<Op::kOperands>, Op::Space> rows;
  // With a fold: the threads that it stands for, and the row that each row prefetches.
  unsigned group_size = 0;
  std::uint32_t rows_ahead = 0;
  std::int64_t elements_ahead = 0;
  float* scales = nullptr;
  Quantizer quantizer = {};
  std::int64_t column_strides[4] = {};
  std::int64_t weight_stride = 0;
  // In place of `weight`, one whose dtype is not `T`. Never with `kFits`.
  const void* mixed_weight = nullptr;
  DataType mixed_dtype = DataType::kFloat32;
};

// The sum of each warp of each group. Using it again takes a barrier in between.
struct alignas(16) WarpSums {
  static constexpr int kWarps = kMaxBlockThreads / kWarpSize;

  float of_group[kSharedBlockThreads / kWarpSize][kWarps];
};

template <int kFold>
__device__ __forceinline__ float SumOverGroup(float value, WarpSums& sums) {
  if (kFold == 1 && blockDim.x <= kWarpSize) {
    return GroupReduce(value, static_cast<int>(blockDim.x), Sum{});
  }
  constexpr int kLanes = kWarpSize / kFold;
  const unsigned warps = blockDim.x / kLanes;
  float* const of_warp = sums.of_group[threadIdx.y];
  if (threadIdx.x >= warps && threadIdx.x < WarpSums::kWarps) of_warp[threadIdx.x] = 0;
  value = WarpReduce<kLanes>(value, Sum{});
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  // Reading them all is quicker than a second round of shuffles.
  float total = 0;
#pragma unroll 1
  for (unsigned first = 0; first < warps; first += 8) {
    const auto a = Vector<float, 4>::Load(of_warp + first);
    const auto b = Vector<float, 4>::Load(of_warp + first + 4);
    total += ((a[0] + a[1]) + (a[2] + a[3])) + ((b[0] + b[1]) + (b[2] + b[3]));
  }
  return total;
}

// Rounded to `T`.
template <typename T, int kSize>
__device__ __forceinline__ Vector<T, kSize> Add(Vector<T, kSize> a, const Vector<T, kSize>& b) {
#if defined(INFINI_OPS_PTX) && __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 2 && kSize == 8) {
    const auto add = [](unsigned x, unsigned y) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
      } else {
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
      }
      return x;
    };
    return {{add(a.word.x, b.word.x), add(a.word.y, b.word.y), add(a.word.z, b.word.z),
             add(a.word.w, b.word.w)}};
  }
#endif
  return Vector<T, kSize>::Generate([&](int i) { return ToFloat(a[i]) + ToFloat(b[i]); });
}

template <typename T, int kSize>
__device__ __forceinline__ float SumOfSquares(const Vector<T, kSize>& vector) {
  float x[kSize];
  vector.ToFloats(x);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

// Whole vectors take only an fp32 weight.
template <typename T, int kSize>
__device__ __forceinline__ void LoadMixedWeights(const Problem<T, false>& problem,
                                                 std::int64_t vector, float (&weights)[kSize]) {
  if constexpr (kSize == 1) {
    weights[0] =
        LoadFloat(problem.mixed_weight, problem.mixed_dtype, vector * problem.weight_stride);
  } else {
    const float* const first = static_cast<const float*>(problem.mixed_weight) + vector * kSize;
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const auto four = Vector<float, 4>::Load(first + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[i + j] = four[j];
    }
  }
}

// `kIsPlain` promises a weight of the dtype `T`, with no bias.
template <bool kIsPlain, typename T, int kSize, bool kFits>
__device__ __forceinline__ Vector<T, kSize> Scale(const Problem<T, kFits>& problem,
                                                  const Vector<T, kSize>& values, float scale,
                                                  const Vector<T, kSize>& weights,
                                                  [[maybe_unused]] std::int64_t vector) {
  float x[kSize], weight[kSize];
  values.ToFloats(x);
  weights.ToFloats(weight);
  if constexpr (!kFits && !kIsPlain) {
    if (problem.mixed_weight != nullptr) LoadMixedWeights(problem, vector, weight);
  }
  return Vector<T, kSize>::Generate([&](int i) {
    return x[i] * scale * (kIsPlain ? weight[i] : weight[i] + problem.weight_addend);
  });
}

template <typename T, int kSize, bool kAdds, bool kFits, int kHeldVectors, bool kQuantizes,
          int kFold = 1>
__global__ void __launch_bounds__(kMaxBlockThreads)
    NormalizeRowsKernel(const Problem<T, kFits> problem) {
  using Vec = Vector<T, kSize>;
  using Index = typename Problem<T, kFits>::Index;
  static_assert(kFits || (!kQuantizes && kFold == 1));
  constexpr int kHeld = kFold * kHeldVectors;
  __shared__ WarpSums sums[2];  // Rows alternate, which saves a barrier.
  AllowNextKernel();

  const bool is_weighted = problem.weight != nullptr;
  const Vec ones = Vec::Generate([](int) { return 1.0F; });
  const auto weight_at = [&](std::int64_t vector) {
    return problem.weight + vector * (kSize == 1 ? problem.weight_stride : kSize);
  };

  constexpr unsigned kLanes = kWarpSize / kFold;
  const unsigned place =
      kFold == 1 ? threadIdx.x : threadIdx.x / kLanes * kWarpSize + threadIdx.x % kLanes;
  const unsigned group_size = kFold == 1 ? blockDim.x : problem.group_size;
  const auto vector_at = [=](int h) -> std::uint32_t {
    return place + h % kFold * kLanes + h / kFold * group_size;
  };

  Index first_row = Index{blockIdx.x} * blockDim.y;
  for (int turn = 0; kFits || first_row < problem.rows.count; turn ^= 1) {
    const Index row = first_row + threadIdx.y;
    const bool has_share = row < problem.rows.count && (kFold == 1 || place < group_size);
    const Index vectors = has_share ? problem.vectors : 0;
    const auto offsets = problem.rows[row];
    const auto at = [&](Op::Operand operand, std::int64_t vector) {
      T* const start = problem.data[operand] + offsets[operand];
      return start + vector * (kSize == 1 ? problem.column_strides[operand] : kSize);
    };
    const auto for_each_held = [&](auto visit) {
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        const Index vector = vector_at(h);
        if (vector < vectors) visit(h, vector);
      }
    };
    const auto for_each_unheld = [&](auto visit) {
#pragma unroll 1
      for (Index i = threadIdx.x + kHeldVectors * blockDim.x; !kFits && i < vectors;
           i += blockDim.x)
        visit(i);
    };
    [[maybe_unused]] const auto quantized_share = [&] {
      auto* const out = reinterpret_cast<std::uint8_t*>(problem.data[Op::kOut]);
      return QuantizedShare(problem.quantizer, out + offsets[Op::kOut],
                            problem.scales + offsets[Op::kScales], vector_at, vectors);
    };

    if (kFits && blockIdx.x < kEarlyBlocks) {
      for_each_held([&](int, Index vector) {
        Prefetch(at(Op::kInput, vector));
        if constexpr (kAdds) Prefetch(at(Op::kResidual, vector));
        if (is_weighted && row < kWeightPrefetchers) Prefetch(weight_at(vector));
      });
    }
    WaitForPreviousKernel();

    Vec held[kHeld] = {}, residuals[kHeld] = {}, weights[kHeld];
    for (Vec& weight : weights) weight = ones;
    for_each_held([&](int h, Index vector) { held[h] = Vec::Load(at(Op::kInput, vector)); });
    if constexpr (kAdds) {
      for_each_held(
          [&](int h, Index vector) { residuals[h] = Vec::Load(at(Op::kResidual, vector)); });
    }
    const auto load_weights = [&] {
      for_each_held([&](int h, Index vector) {
        if (is_weighted) weights[h] = Vec::Load(weight_at(vector));
      });
    };
    if constexpr (kFold == 1) {
      load_weights();
    } else if (row + problem.rows_ahead < problem.rows.count) {
      for_each_held(
          [&](int, Index vector) { Prefetch(at(Op::kInput, vector) + problem.elements_ahead); });
    }
    [[maybe_unused]] float scale_or_bound = 0;
    if constexpr (kQuantizes) scale_or_bound = quantized_share().LoadScaleOrBound();

    float of_lane[kFold] = {};
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      if constexpr (kAdds) held[h] = Add(held[h], residuals[h]);
      of_lane[h % kFold] += SumOfSquares(held[h]);
    }
    float squares = of_lane[0];
    if constexpr (kFold == 2) squares += of_lane[1];
    if constexpr (kAdds) {
      for_each_held([&](int h, Index vector) { held[h].Store(at(Op::kSum, vector)); });
    }
    // In blocks, so that an outlier swallows the small squares of its own block only.
    float block_squares = 0;
    unsigned terms = 0;
    for_each_unheld([&](Index vector) {
      Vec x = Vec::Load(at(Op::kInput, vector));
      if constexpr (kAdds) {
        x = Add(x, Vec::Load(at(Op::kResidual, vector)));
        x.Store(at(Op::kSum, vector));
      }
      block_squares += SumOfSquares(x);
      if (++terms % kTermsPerBlock == 0) {
        squares += block_squares;
        block_squares = 0;
      }
    });
    if constexpr (!kFits) squares += block_squares;

    squares = SumOverGroup<kFold>(squares, sums[turn]);
    if constexpr (kFold > 1) load_weights();  // Any earlier, they would not fit the registers.
    const float scale = rsqrtf(fmaf(squares, problem.inverse_width, problem.eps));
    const auto scale_held = [&](auto is_plain) {
      for_each_held([&](int h, Index vector) {
        held[h] = Scale<decltype(is_plain)::value>(problem, held[h], scale, weights[h], vector);
        if constexpr (!kQuantizes) held[h].Store(at(Op::kOut, vector));
      });
    };
    if (problem.weight_addend == 0 && (kFits || problem.mixed_weight == nullptr)) {
      scale_held(std::true_type{});
    } else {
      scale_held(std::false_type{});
    }
    if constexpr (kQuantizes) {
      quantized_share().Store(held, scale_or_bound, [](float amax) { return LargestInRow(amax); });
    }
    for_each_unheld([&](Index vector) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      const Vec weight = is_weighted ? Vec::Load(weight_at(vector)) : ones;
      Scale<false>(problem, x, scale, weight, vector).Store(at(Op::kOut, vector));
    });

    if constexpr (kFits) break;
    first_row += Index{gridDim.x} * blockDim.y;
  }
}

}  // namespace infini::ops::gpu::norm
