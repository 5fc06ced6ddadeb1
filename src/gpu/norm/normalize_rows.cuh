#pragma once

// A group of threads owns a row: part of a warp, or whole warps. A block is `blockDim.y` groups.
// Each thread keeps its share in registers between the sum of squares and the scaling, so a row is
// read once; only what exceeds that share is read again.
//
// The group's size follows from the width alone, so a row's bits do not depend on the batch.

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

  float of_group[kSharedBlockThreads / (2 * kWarpSize)][kWarps];
};

__device__ __forceinline__ float SumOverGroup(float value, WarpSums& sums) {
  if (blockDim.x <= kWarpSize) return GroupReduce(value, static_cast<int>(blockDim.x), Sum{});
  const unsigned warps = blockDim.x / kWarpSize;
  float* const of_warp = sums.of_group[threadIdx.y];
  if (threadIdx.x >= warps && threadIdx.x < WarpSums::kWarps) of_warp[threadIdx.x] = 0;
  value = WarpReduce(value, Sum{});
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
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

template <typename T, int kSize, bool kFits>
__device__ __forceinline__ Vector<T, kSize> Scale(const Problem<T, kFits>& problem,
                                                  const Vector<T, kSize>& values, float scale,
                                                  const Vector<T, kSize>& weights,
                                                  [[maybe_unused]] std::int64_t vector) {
  float x[kSize], weight[kSize];
  values.ToFloats(x);
  weights.ToFloats(weight);
  if constexpr (!kFits) {
    if (problem.mixed_weight != nullptr) LoadMixedWeights(problem, vector, weight);
  }
  return Vector<T, kSize>::Generate(
      [&](int i) { return x[i] * scale * (weight[i] + problem.weight_addend); });
}

template <typename T, int kSize, bool kAdds, bool kFits, int kHeldVectors, bool kQuantizes>
__global__ void __launch_bounds__(kMaxBlockThreads)
    NormalizeRowsKernel(const Problem<T, kFits> problem) {
  using Vec = Vector<T, kSize>;
  using Index = typename Problem<T, kFits>::Index;
  static_assert(kFits || !kQuantizes);
  __shared__ WarpSums sums[2];  // Rows alternate, which saves a barrier.
  AllowNextKernel();

  const bool is_weighted = problem.weight != nullptr;
  const Vec ones = Vec::Generate([](int) { return 1.0F; });
  const auto weight_at = [&](std::int64_t vector) {
    return problem.weight + vector * (kSize == 1 ? problem.weight_stride : kSize);
  };

  Index first_row = Index{blockIdx.x} * blockDim.y;
  for (int turn = 0; kFits || first_row < problem.rows.count; turn ^= 1) {
    const Index row = first_row + threadIdx.y;
    const Index vectors = row < problem.rows.count ? problem.vectors : 0;
    const auto offsets = problem.rows[row];
    const auto at = [&](Op::Operand operand, std::int64_t vector) {
      T* const start = problem.data[operand] + offsets[operand];
      return start + vector * (kSize == 1 ? problem.column_strides[operand] : kSize);
    };
    const auto for_each_held = [&](auto visit) {
#pragma unroll
      for (int h = 0; h < kHeldVectors; ++h) {
        const Index vector = threadIdx.x + h * blockDim.x;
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
                            problem.scales + offsets[Op::kScales], threadIdx.x, vectors);
    };

    if (kFits && blockIdx.x < kEarlyBlocks) {
      for_each_held([&](int, Index vector) {
        Prefetch(at(Op::kInput, vector));
        if constexpr (kAdds) Prefetch(at(Op::kResidual, vector));
        if (is_weighted && row < kWeightPrefetchers) Prefetch(weight_at(vector));
      });
    }
    WaitForPreviousKernel();

    Vec held[kHeldVectors] = {}, residuals[kHeldVectors] = {}, weights[kHeldVectors];
    for (Vec& weight : weights) weight = ones;
    for_each_held([&](int h, Index vector) { held[h] = Vec::Load(at(Op::kInput, vector)); });
    if constexpr (kAdds) {
      for_each_held(
          [&](int h, Index vector) { residuals[h] = Vec::Load(at(Op::kResidual, vector)); });
    }
    for_each_held([&](int h, Index vector) {
      if (is_weighted) weights[h] = Vec::Load(weight_at(vector));
    });

    [[maybe_unused]] float scale_or_bound = 0;
    if constexpr (kQuantizes) scale_or_bound = quantized_share().LoadScaleOrBound();

    float squares = 0;
#pragma unroll
    for (int h = 0; h < kHeldVectors; ++h) {
      if constexpr (kAdds) held[h] = Add(held[h], residuals[h]);
      squares += SumOfSquares(held[h]);
    }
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

    squares = SumOverGroup(squares, sums[turn]);
    const float scale = rsqrtf(fmaf(squares, problem.inverse_width, problem.eps));
    for_each_held([&](int h, Index vector) {
      held[h] = Scale(problem, held[h], scale, weights[h], vector);
      if constexpr (!kQuantizes) held[h].Store(at(Op::kOut, vector));
    });
    if constexpr (kQuantizes) {
      quantized_share().Store(held, scale_or_bound, [](float amax) { return LargestInRow(amax); });
    }
    for_each_unheld([&](Index vector) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      const Vec weight = is_weighted ? Vec::Load(weight_at(vector)) : ones;
      Scale(problem, x, scale, weight, vector).Store(at(Op::kOut, vector));
    });

    if constexpr (kFits) break;
    first_row += Index{gridDim.x} * blockDim.y;
  }
}

// Single elements are held in greater numbers, to keep enough loads in flight.
template <int kSize>
inline constexpr int kUsuallyHeld = kSize > 1 ? 2 : 6;

inline bool HasMixedWeight(const Op::Args& args) {
  return args.weight != nullptr && args.weight->dtype() != args.input.dtype();
}

// Whether everything but `out` can be moved in whole vectors.
inline bool HasAlignedInputs(const Op::Args& args) {
  const auto is_aligned = [](const Tensor* tensor) {
    return tensor == nullptr || HasAlignedRows(*tensor, kVectorBytes);
  };
  return args.input.size(-1) * args.input.element_size() % kVectorBytes == 0 &&
         is_aligned(&args.input) && is_aligned(args.residual) && is_aligned(args.sum) &&
         is_aligned(args.weight) &&
         (!HasMixedWeight(args) || args.weight->dtype() == DataType::kFloat32);
}

// How rows of `kSize`-element vectors are dealt to threads. That fixes the order of each sum, so
// it is the same whether or not the output is quantized.
template <int kSize>
struct Plan {
  Plan(const Context& context, const Op::Args& args) : rows(args.Rows()) {
    const std::int64_t vectors = Dim(args.input, -1) / kSize;
    // Two vectors each, or three if a third of the group would idle, with too few loads in flight.
    holds_three = kSize > 1 && 3 * vectors < 4 * std::int64_t{ThreadsToHold(vectors, 2)};
    const int held_vectors = holds_three ? 3 : kUsuallyHeld<kSize>;
    const int group_size = ThreadsToHold(vectors, held_vectors);
    shape.block = BlockForRows(context, rows.count, group_size);
    const auto blocks = CeilDiv<std::int64_t>(rows.count, shape.block.y);
    shape.grid = GridFor(blocks);
    fits = rows.rank <= RowGrid<Op::kOperands>::kMaxRank && vectors <= held_vectors * group_size &&
           blocks == GridFor(blocks) && !HasMixedWeight(args);
  }

  Op::Space rows;
  LaunchShape shape;
  bool holds_three;
  bool fits;
};

template <typename T, bool kFits, int kHeldVectors, bool kQuantizes, int kSize>
void LaunchGroups(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  using Task = Problem<T, kFits>;
  const std::int64_t width = Dim(args.input, -1);
  Task problem{{},
               nullptr,
               static_cast<typename Task::Index>(width / kSize),
               1.0F / static_cast<float>(width),
               args.eps,
               args.WeightAddend(),
               decltype(Task::rows)(plan.rows)};
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    problem.data[operand] = DataAs<T>(args[operand]);
    problem.column_strides[operand] = args[operand].stride(-1);
  }
  if (HasMixedWeight(args)) {
    problem.mixed_weight = args.weight->data();
    problem.mixed_dtype = args.weight->dtype();
  } else if (args.weight != nullptr) {
    problem.weight = DataAs<T>(*args.weight);
  }
  if (args.weight != nullptr) problem.weight_stride = args.weight->stride(0);
  if constexpr (kQuantizes) {
    problem.scales = DataAs<float>(args.quantization->scales);
    problem.quantizer = args.quantization->quantizer;
  }
  Launch(context,
         args.residual != nullptr
             ? NormalizeRowsKernel<T, kSize, true, kFits, kHeldVectors, kQuantizes>
             : NormalizeRowsKernel<T, kSize, false, kFits, kHeldVectors, kQuantizes>,
         plan.shape, problem);
}

template <typename T, bool kQuantizes, int kSize>
void LaunchFitting(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  if (plan.holds_three) return LaunchGroups<T, true, 3, kQuantizes>(context, args, plan);
  LaunchGroups<T, true, 2, kQuantizes>(context, args, plan);
}

}  // namespace infini::ops::gpu::norm
