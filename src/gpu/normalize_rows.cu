// A team of threads owns a row: a whole block, or part of a warp for narrow rows. Each thread keeps
// its share in registers between the sum of squares and the scaling, so a row is read once; only
// what exceeds that share is read again.
//
// The team's size follows from the width alone, so a row's bits do not depend on the batch.

#include "ops/normalize_rows.h"

#include <algorithm>

#include "gpu/launch.h"
#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"

namespace infini::ops::gpu {
namespace {

using Op = NormalizeRows;

constexpr int kHeldVectors = 2;
constexpr int kSharedBlockThreads = 256;  // Of a block that several teams share.

template <typename T>
struct Problem {
  T* data[4];  // By `Op::Operand`, as are the column strides.
  const T* weight;
  std::int64_t vectors;
  unsigned team_size;
  unsigned teams_log2;  // Per block.
  float inverse_width;
  float eps;
  std::int64_t column_strides[4];
  std::int64_t weight_stride;
  StridedSpace<4> rows;
};

__device__ __forceinline__ float SumOverTeam(float value, unsigned team_size,
                                             BlockReduceStorage<float>& storage) {
  if (team_size > kWarpSize) return BlockReduce(value, 0.0F, Sum(), storage);
#pragma unroll
  for (unsigned distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < team_size) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// With `kFits`, rows are evenly spaced and fit the registers, and the grid covers them. A few rows
// cost only latency, of which fetching the other cases' code would be a good part.
template <typename T, int kSize, bool kAdds, bool kFits>
__global__ void __launch_bounds__(kMaxBlockThreads) NormalizeRowsKernel(const Problem<T> problem) {
  using Vec = Vector<T, kSize>;
  __shared__ BlockReduceStorage<float> storage[2];  // Rows alternate, which saves a barrier.
  AllowNextKernel();

  const unsigned team_size = problem.team_size;
  const unsigned member = problem.teams_log2 == 0 ? threadIdx.x : threadIdx.x & (team_size - 1);
  const unsigned team = (threadIdx.x << problem.teams_log2) / kSharedBlockThreads;
  const bool is_weighted = problem.weight != nullptr;
  const auto weight_at = [&](std::int64_t vector) {
    return problem.weight + vector * (kSize == 1 ? problem.weight_stride : kSize);
  };

  std::int64_t first_row = std::int64_t{blockIdx.x} << problem.teams_log2;
  for (int turn = 0; first_row < problem.rows.count; turn ^= 1) {
    const std::int64_t row = first_row + (problem.teams_log2 == 0 ? 0 : team);
    const std::int64_t vectors = row < problem.rows.count ? problem.vectors : 0;
    const Offsets<4> offsets = kFits ? Offsets<4>{} : problem.rows[row];
    const auto at = [&](Op::Operand operand, std::int64_t vector) {
      const std::int64_t start =
          kFits ? row * problem.rows.outermost.strides[operand] : offsets[operand];
      return problem.data[operand] + start +
             vector * (kSize == 1 ? problem.column_strides[operand] : kSize);
    };
    const auto for_each_held = [&](auto visit) {
#pragma unroll
      for (int h = 0; h < kHeldVectors; ++h) {
        if (member + h * team_size < vectors) visit(h, member + h * team_size);
      }
    };
    const auto for_each_unheld = [&](auto visit) {
#pragma unroll 1
      for (std::int64_t i = member + kHeldVectors * team_size; !kFits && i < vectors;
           i += team_size)
        visit(i);
    };

    // Only the first blocks can start before the previous kernel ends.
    if (kFits && blockIdx.x < 256) {
      for_each_held([&](int, unsigned vector) {
        Prefetch(at(Op::kInput, vector));
        if constexpr (kAdds) Prefetch(at(Op::kResidual, vector));
        if (is_weighted) Prefetch(weight_at(vector));
      });
    }
    WaitForPreviousKernel();

    Vec held[kHeldVectors] = {}, residuals[kHeldVectors] = {}, weights[kHeldVectors] = {};
    for_each_held([&](int h, unsigned vector) {
      held[h] = Vec::Load(at(Op::kInput, vector));
      if constexpr (kAdds) residuals[h] = Vec::Load(at(Op::kResidual, vector));
      if (is_weighted) weights[h] = Vec::Load(weight_at(vector));
    });

    float squares = 0;
    const auto absorb = [&](std::int64_t vector, Vec& x, const Vec& residual) {
      if constexpr (kAdds) {
        float sum[kSize];
#pragma unroll
        for (int i = 0; i < kSize; ++i) sum[i] = ToFloat(x[i]) + ToFloat(residual[i]);
        x = Vec::FromFloats(sum);
        x.Store(at(Op::kSum, vector));
      }
      float part = 0;
#pragma unroll
      for (int i = 0; i < kSize; ++i) part = fmaf(ToFloat(x[i]), ToFloat(x[i]), part);
      squares += part;
    };
    for_each_held([&](int h, unsigned vector) { absorb(vector, held[h], residuals[h]); });
    for_each_unheld([&](std::int64_t vector) {
      Vec x = Vec::Load(at(Op::kInput, vector));
      absorb(vector, x, kAdds ? Vec::Load(at(Op::kResidual, vector)) : x);
    });

    squares = SumOverTeam(squares, team_size, storage[turn]);
    const float scale = rsqrtf(fmaf(squares, problem.inverse_width, problem.eps));
    const auto emit = [&](std::int64_t vector, const Vec& x, const Vec& weight) {
      float y[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        y[i] = ToFloat(x[i]) * scale * (is_weighted ? ToFloat(weight[i]) : 1.0F);
      }
      Vec::FromFloats(y).Store(at(Op::kOut, vector));
    };
    for_each_held([&](int h, unsigned vector) { emit(vector, held[h], weights[h]); });
    for_each_unheld([&](std::int64_t vector) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      emit(vector, x, is_weighted ? Vec::Load(weight_at(vector)) : x);
    });

    if constexpr (kFits) break;
    first_row += std::int64_t{gridDim.x} << problem.teams_log2;
  }
}

template <typename T, int kSize>
void LaunchRows(const Context& context, const Op::Args& args) {
  const std::int64_t width = Dim(args.input, -1);
  Problem<T> problem{{}, nullptr, width / kSize, 1, 0, 1.0F / static_cast<float>(width), args.eps,
                     {}, 0,       args.Rows()};
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    problem.data[operand] = DataAs<T>(args[operand]);
    problem.column_strides[operand] = args[operand].stride(-1);
  }
  if (args.weight != nullptr) {
    problem.weight = DataAs<T>(*args.weight);
    problem.weight_stride = args.weight->stride(0);
  }

  const std::int64_t wanted = CeilDiv<std::int64_t>(problem.vectors, kHeldVectors);
  if (wanted > kWarpSize) {
    problem.team_size =
        std::min<std::int64_t>(RoundUp<std::int64_t>(wanted, kWarpSize), kMaxBlockThreads);
  } else {
    while (problem.team_size < wanted) problem.team_size *= 2;
    while (problem.team_size << problem.teams_log2 < kSharedBlockThreads) ++problem.teams_log2;
  }
  const std::int64_t blocks = CeilDiv(problem.rows.count, std::int64_t{1} << problem.teams_log2);

  const bool adds = args.residual != nullptr;
  auto kernel = adds ? NormalizeRowsKernel<T, kSize, true, false>
                     : NormalizeRowsKernel<T, kSize, false, false>;
  if constexpr (kSize > 1) {
    if (problem.rows.rank == 1 && wanted <= problem.team_size && blocks == GridFor(blocks)) {
      kernel = adds ? NormalizeRowsKernel<T, kSize, true, true>
                    : NormalizeRowsKernel<T, kSize, false, true>;
    }
  }
  Launch(context, kernel, {GridFor(blocks), problem.team_size << problem.teams_log2}, problem);
}

bool NormalizeRowsInRegisters(const Context& context, const Op::Args& args) {
  bool is_aligned = args.input.size(-1) * args.input.element_size() % kVectorBytes == 0 &&
                    (args.weight == nullptr || HasAlignedRows(*args.weight, kVectorBytes));
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    is_aligned = is_aligned && HasAlignedRows(args[operand], kVectorBytes);
  }
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    is_aligned ? LaunchRows<T, kVectorSize<T>>(context, args) : LaunchRows<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeRowsInRegisters, Level::kPortable);

}  // namespace
}  // namespace infini::ops::gpu
