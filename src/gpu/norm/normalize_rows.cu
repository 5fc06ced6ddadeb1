// A group of threads owns a row: part of a warp, or whole warps. A block is `blockDim.y` groups.
// Each thread keeps its share in registers between the sum of squares and the scaling, so a row is
// read once; only what exceeds that share is read again.
//
// The group's size follows from the width alone, so a row's bits do not depend on the batch.

#include "primitives/norm/normalize_rows.h"

#include <algorithm>
#include <type_traits>

#include "gpu/base/items.cuh"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu {
namespace {

using Op = NormalizeRows;

constexpr int kSharedBlockThreads = 256;  // The most in a block that several groups share.
constexpr int kEarlyBlocks = 256;  // Only the first can start before the previous kernel ends.
// Rows that prefetch the weight. If all did, they would queue at its lines: 4 µs on an H100.
constexpr int kWeightPrefetchers = 4;
constexpr unsigned kTermsPerBlock = 64;

// Rows of at most two dimensions, such as the query heads in a QKV buffer. Fewer than 2^31.
struct RowGrid {
  explicit RowGrid(const StridedSpace<4>& rows)
      : count(rows.count), inner_size(rows.dimensions[0].size) {
    std::copy_n(rows.dimensions[0].strides, 4, inner_strides);
    std::copy_n(rows.outermost.strides, 4, outer_strides);
  }

  __device__ __forceinline__ Offsets<4> operator[](std::uint32_t row) const {
    const std::uint32_t outer = inner_size.Quotient(row);
    const std::uint32_t inner = row - outer * static_cast<std::uint32_t>(inner_size.value());
    Offsets<4> offsets;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      offsets.values[t] = outer * outer_strides[t] + inner * inner_strides[t];
    }
    return offsets;
  }

  std::uint32_t count;
  Divisor inner_size;
  std::int64_t inner_strides[4], outer_strides[4];
};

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
  std::conditional_t<kFits, RowGrid, StridedSpace<4>> rows;
  std::int64_t column_strides[4];
  std::int64_t weight_stride;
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

template <typename T, int kSize>
__device__ __forceinline__ Vector<T, kSize> Scale(const Vector<T, kSize>& vector, float scale,
                                                  const Vector<T, kSize>& weights) {
  float x[kSize], weight[kSize];
  vector.ToFloats(x);
  weights.ToFloats(weight);
  return Vector<T, kSize>::Generate([&](int i) { return x[i] * scale * weight[i]; });
}

template <typename T, int kSize, bool kAdds, bool kFits, int kHeldVectors>
__global__ void __launch_bounds__(kMaxBlockThreads)
    NormalizeRowsKernel(const Problem<T, kFits> problem) {
  using Vec = Vector<T, kSize>;
  using Index = typename Problem<T, kFits>::Index;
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
    const Offsets<4> offsets = problem.rows[row];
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
      Scale(held[h], scale, weights[h]).Store(at(Op::kOut, vector));
    });
    for_each_unheld([&](Index vector) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      const Vec weight = is_weighted ? Vec::Load(weight_at(vector)) : ones;
      Scale(x, scale, weight).Store(at(Op::kOut, vector));
    });

    if constexpr (kFits) break;
    first_row += Index{gridDim.x} * blockDim.y;
  }
}

template <typename T, int kSize, bool kFits, int kHeldVectors>
void LaunchGroups(const Context& context, const Op::Args& args, const StridedSpace<4>& rows,
                  const LaunchShape& shape) {
  using Task = Problem<T, kFits>;
  const std::int64_t width = Dim(args.input, -1);
  Task problem{{},
               nullptr,
               static_cast<typename Task::Index>(width / kSize),
               1.0F / static_cast<float>(width),
               args.eps,
               decltype(Task::rows)(rows),
               {},
               0};
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    problem.data[operand] = DataAs<T>(args[operand]);
    problem.column_strides[operand] = args[operand].stride(-1);
  }
  if (args.weight != nullptr) {
    problem.weight = DataAs<T>(*args.weight);
    problem.weight_stride = args.weight->stride(0);
  }
  Launch(context,
         args.residual != nullptr ? NormalizeRowsKernel<T, kSize, true, kFits, kHeldVectors>
                                  : NormalizeRowsKernel<T, kSize, false, kFits, kHeldVectors>,
         shape, problem);
}

// The smallest group that holds `vectors`, or else the largest there is.
int GroupSizeFor(std::int64_t vectors, int held_vectors) {
  const auto wanted = CeilDiv<std::int64_t>(vectors, held_vectors);
  if (wanted > kMaxBlockThreads) return kMaxBlockThreads;
  if (wanted > kWarpSize) return RoundUp(static_cast<int>(wanted), kWarpSize);
  int size = 1;
  while (size < wanted) size *= 2;
  return size;
}

template <typename T, int kSize>
void LaunchRows(const Context& context, const Op::Args& args) {
  const StridedSpace<4> rows = args.Rows();
  const std::int64_t vectors = Dim(args.input, -1) / kSize;
  // Two vectors each, or three if a third of the group would idle, with too few loads in flight.
  // Single elements take more for the same reason.
  constexpr int kUsuallyHeld = kSize > 1 ? 2 : 6;
  const bool holds_three = kSize > 1 && 3 * vectors < 4 * std::int64_t{GroupSizeFor(vectors, 2)};
  const int held_vectors = holds_three ? 3 : kUsuallyHeld;
  const int group_size = GroupSizeFor(vectors, held_vectors);

  // Groups share a block, since starting one takes longer than a narrow row. Few rows spread out.
  const std::int64_t multiprocessors = FactsOf(context).multiprocessors;
  int groups = CeilDiv(kWarpSize, group_size);
  while (2 * groups * group_size <= kSharedBlockThreads && rows.count > groups * multiprocessors) {
    groups *= 2;
  }
  const auto blocks = CeilDiv<std::int64_t>(rows.count, groups);
  const LaunchShape shape{GridFor(blocks), dim3(group_size, groups)};
  if constexpr (kSize > 1) {
    if (rows.rank <= 2 && vectors <= held_vectors * group_size && blocks == GridFor(blocks)) {
      return holds_three ? LaunchGroups<T, kSize, true, 3>(context, args, rows, shape)
                         : LaunchGroups<T, kSize, true, 2>(context, args, rows, shape);
    }
  }
  LaunchGroups<T, kSize, false, kUsuallyHeld>(context, args, rows, shape);
}

bool NormalizeRowsInRegisters(const Context& context, const Op::Args& args) {
  bool is_aligned = args.input.size(-1) * args.input.element_size() % kVectorBytes == 0 &&
                    (args.weight == nullptr || HasAlignedRows(*args.weight, kVectorBytes));
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    is_aligned = is_aligned && HasAlignedRows(args[operand], kVectorBytes);
  }
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (is_aligned) return LaunchRows<T, kVectorSize<T>>(context, args);
    LaunchRows<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeRowsInRegisters, Level::kPortable,
                      Features(kFloats, Op::Feature::kResidual));

}  // namespace
}  // namespace infini::ops::gpu
