// A block owns one row at a time. Each thread keeps its share in registers between the sum of
// squares and the scaling, so a row is read once; only what exceeds that share is read again.
//
// The block's size follows from the width alone, so a row's bits do not depend on the batch.

#include "ops/normalize_rows.h"

#include <algorithm>

#include "gpu/launch.h"
#include "gpu/reduce.cuh"
#include "gpu/vector.cuh"

namespace infini::ops::gpu {
namespace {

using Op = NormalizeRows;

constexpr int kHeldVectors = 2;

template <typename T>
struct Problem {
  T* data[4];  // By `Op::Operand`, as are the column strides.
  std::int64_t column_strides[4];
  const T* weight;
  std::int64_t weight_stride;
  std::int64_t vectors;
  float inverse_width;
  float eps;
  StridedSpace<4> rows;
};

template <typename T, int kSize, bool kAdds>
__global__ void __launch_bounds__(kMaxBlockThreads) NormalizeRowsKernel(const Problem<T> problem) {
  using Vec = Vector<T, kSize>;
  __shared__ BlockReduceStorage<float> storage[2];  // Rows alternate, which saves a barrier.

  const auto weight_at = [&](std::int64_t vector) {
    return problem.weight + vector * (kSize == 1 ? problem.weight_stride : kSize);
  };
  const bool is_weighted = problem.weight != nullptr;
  AllowNextKernel();
  WaitForPreviousKernel();

  int turn = 0;
  for (std::int64_t row = blockIdx.x; row < problem.rows.count; row += gridDim.x, turn ^= 1) {
    const Offsets<4> offsets = problem.rows[row];
    const auto at = [&](Op::Operand operand, std::int64_t vector) {
      const std::int64_t step = kSize == 1 ? problem.column_strides[operand] : kSize;
      return problem.data[operand] + offsets[operand] + vector * step;
    };

    float squares = 0;
    const auto absorb = [&](std::int64_t vector, Vec& x, const Vec& residual) {
      if constexpr (kAdds) {
        float sum[kSize];
#pragma unroll
        for (int i = 0; i < kSize; ++i) sum[i] = ToFloat(x[i]) + ToFloat(residual[i]);
        x = Vec::FromFloats(sum);
        x.Store(at(Op::kSum, vector));
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) squares = fmaf(ToFloat(x[i]), ToFloat(x[i]), squares);
    };

    Vec held[kHeldVectors] = {}, residuals[kHeldVectors] = {}, weights[kHeldVectors] = {};
#pragma unroll
    for (int h = 0; h < kHeldVectors; ++h) {
      const unsigned vector = threadIdx.x + h * blockDim.x;
      if (vector >= problem.vectors) continue;
      held[h] = Vec::Load(at(Op::kInput, vector));
      if constexpr (kAdds) residuals[h] = Vec::Load(at(Op::kResidual, vector));
      if (is_weighted) weights[h] = Vec::Load(weight_at(vector));
    }
#pragma unroll
    for (int h = 0; h < kHeldVectors; ++h) {
      const unsigned vector = threadIdx.x + h * blockDim.x;
      if (vector < problem.vectors) absorb(vector, held[h], residuals[h]);
    }
    const std::int64_t first_unheld = threadIdx.x + kHeldVectors * blockDim.x;
#pragma unroll 1
    for (std::int64_t vector = first_unheld; vector < problem.vectors; vector += blockDim.x) {
      Vec x = Vec::Load(at(Op::kInput, vector));
      absorb(vector, x, kAdds ? Vec::Load(at(Op::kResidual, vector)) : x);
    }

    squares = BlockReduce(squares, 0.0F, Sum(), storage[turn]);
    const float scale = rsqrtf(fmaf(squares, problem.inverse_width, problem.eps));
    const auto emit = [&](std::int64_t vector, const Vec& x, const Vec& weight) {
      float y[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        y[i] = ToFloat(x[i]) * scale * (is_weighted ? ToFloat(weight[i]) : 1.0F);
      }
      Vec::FromFloats(y).Store(at(Op::kOut, vector));
    };
#pragma unroll
    for (int h = 0; h < kHeldVectors; ++h) {
      const unsigned vector = threadIdx.x + h * blockDim.x;
      if (vector < problem.vectors) emit(vector, held[h], weights[h]);
    }
#pragma unroll 1
    for (std::int64_t vector = first_unheld; vector < problem.vectors; vector += blockDim.x) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      emit(vector, x, is_weighted ? Vec::Load(weight_at(vector)) : x);
    }
  }
}

template <typename T, int kSize>
void LaunchRows(const Context& context, const Op::Args& args) {
  const std::int64_t width = Dim(args.input, -1);
  Problem<T> problem{
      {}, {}, nullptr, 0, width / kSize, 1.0F / static_cast<float>(width), args.eps, args.Rows()};
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    problem.data[operand] = DataAs<T>(args[operand]);
    problem.column_strides[operand] = args[operand].stride(-1);
  }
  if (args.weight != nullptr) {
    problem.weight = DataAs<T>(*args.weight);
    problem.weight_stride = args.weight->stride(0);
  }
  const std::int64_t warps = CeilDiv<std::int64_t>(problem.vectors, kHeldVectors * kWarpSize);
  const auto threads =
      static_cast<unsigned>(std::min<std::int64_t>(warps * kWarpSize, kMaxBlockThreads));
  Launch(context,
         args.residual != nullptr ? NormalizeRowsKernel<T, kSize, true>
                                  : NormalizeRowsKernel<T, kSize, false>,
         {GridFor(problem.rows.count), threads}, problem);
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
