#pragma once

// A group of threads owns a row: part of a warp, or whole warps. A block is `blockDim.y` groups.
// Each thread keeps its share in registers between the sums and the scaling, so a row is read once;
// only what exceeds that share is read again.
//
// The group's size follows from the width alone, so a row's bits do not depend on the batch. With a
// `kFold` of 2, half as many threads make the same sums: each stands for two lanes that are half a
// warp apart, and adds their shares as the first shuffle would have.

#include <type_traits>

#include "gpu/elementwise/quantize.cuh"
#include "gpu/norm/problem.cuh"
#include "gpu/norm/sums.cuh"

namespace infini::ops::gpu::norm {

// Only the first blocks can start before the previous kernel ends.
inline constexpr int kEarlyBlocks = 256;
// Rows that prefetch the weight. If all did, they would queue at its lines: 4 µs on an H100.
inline constexpr int kWeightPrefetchers = 4;

template <typename T, int kSize, Form kForm, bool kFits, int kHeldVectors, bool kQuantizes,
          int kFold = 1>
__global__ void __launch_bounds__(kMaxBlockThreads)
    NormalizeRowsKernel(const Problem<T, kFits> problem) {
  using Vec = Vector<T, kSize>;
  using Index = typename Problem<T, kFits>::Index;
  static_assert(kFits || (!kQuantizes && kFold == 1));
  constexpr bool kAdds = kForm == Form::kResidual, kGates = kForm == Form::kGated,
                 kCenters = kForm == Form::kCentered;
  constexpr int kHeld = kFold * kHeldVectors;
  // Rounds of sums alternate, which saves a barrier: those of two rows, or a centered row's two.
  __shared__ WarpSums warp_sums[2][kCenters ? 2 : 1];
  AllowNextKernel();

  const Parameter<T>& weight = problem.weight;
  const Parameter<T>& bias = problem.bias;
  const Vec ones = Vec::Generate([](int) { return 1.0F; });
  const Vec zeros = Vec::Generate([](int) { return -0.0F; });  // Adding -0 changes no number.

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
        if constexpr (kAdds || kGates) Prefetch(at(Op::kOther, vector));
        if (row >= kWeightPrefetchers) return;
        if (weight.data != nullptr) Prefetch(weight.template At<kSize>(vector));
        if (kCenters && bias.data != nullptr) Prefetch(bias.template At<kSize>(vector));
      });
    }
    WaitForPreviousKernel();

    // `others` are the residuals, the gates or the biases.
    Vec held[kHeld] = {}, others[kHeld] = {}, weights[kHeld];
    for (Vec& vector : weights) vector = ones;
    const auto load_other = [&](Index vector) {
      if (kCenters) return bias.LoadOr(zeros, vector);
      return kAdds || kGates ? Vec::Load(at(Op::kOther, vector)) : Vec{};
    };
    const auto load_weights = [&] {
      for_each_held([&](int h, Index vector) {
        if (weight.data != nullptr) weights[h] = Vec::Load(weight.template At<kSize>(vector));
      });
    };
    for_each_held([&](int h, Index vector) { held[h] = Vec::Load(at(Op::kInput, vector)); });
    if constexpr (kFold == 1) {
      for_each_held([&](int h, Index vector) { others[h] = load_other(vector); });
      load_weights();
    } else if (row + problem.rows_ahead < problem.rows.count) {
      for_each_held(
          [&](int, Index vector) { Prefetch(at(Op::kInput, vector) + problem.elements_ahead); });
    }
    [[maybe_unused]] float scale_or_bound = 0;
    if constexpr (kQuantizes) scale_or_bound = quantized_share().LoadScaleOrBound();

    if constexpr (kAdds) {
#pragma unroll
      for (int h = 0; h < kHeld; ++h) held[h] = Add(held[h], others[h]);
      for_each_held([&](int h, Index vector) { held[h].Store(at(Op::kSum, vector)); });
    }
    const auto sum_row = [&](float pivot, int round) -> RowSums {
      RowSums of_lane[kFold];
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        // The zeros beyond a row's end need no test, unless they deviate.
        if (pivot == 0 || vector_at(h) < vectors) {
          of_lane[h % kFold] += SumOverVector(held[h], pivot);
        }
        if constexpr (kFold > 1 && kCenters) ForgetFloats(held[h]);
      }
      if constexpr (kFold == 2) of_lane[0] += of_lane[1];
      LongSums whole(of_lane[0]);
      for_each_unheld([&](Index vector) {
        Vec x = Vec::Load(at(Op::kInput, vector));
        if constexpr (kAdds) {
          x = Add(x, load_other(vector));
          x.Store(at(Op::kSum, vector));
        }
        whole.Add(SumOverVector(x, pivot));
      });
      const RowSums own = kFits ? of_lane[0] : whole.Total();
      return SumOverGroup<kFold>(own, warp_sums[round]);
    };

    Statistics statistics{};
    if constexpr (kCenters) {
      Moments moments(0, sum_row(0, 0), problem.inverse_width);
      // A round has a barrier, so all of the block's rows take the second. Most get the same sums.
      if (__syncthreads_count(!moments.AreAccurate()) != 0) {
        const float pivot = moments.AreAccurate() ? 0 : moments.offset;
        moments = Moments(pivot, sum_row(pivot, 1), problem.inverse_width);
      }
      const float scale = rsqrtf(moments.variance + problem.eps);
      statistics = {scale, moments.pivot, -moments.offset * scale};
    } else {
      statistics.scale = rsqrtf(fmaf(sum_row(0, turn).squares, problem.inverse_width, problem.eps));
    }
    // Any earlier, a fold's weights would not fit the registers. With biases, they fit only one
    // vector at a time.
    if constexpr (kFold > 1 && !kCenters) load_weights();

    const auto normalize_held = [&](auto is_plain) {
      for_each_held([&](int h, Index vector) {
        if constexpr (kFold > 1 && kCenters) {
          weights[h] = weight.LoadOr(ones, vector);
          others[h] = load_other(vector);
        }
        held[h] = Normalize<kForm, decltype(is_plain)::value>(problem, statistics, vector, held[h],
                                                              weights[h], others[h]);
        if constexpr (!kQuantizes) held[h].Store(at(Op::kOut, vector));
      });
    };
    const bool is_mixed = (!kFits || HasGateOrMean(kForm)) &&
                          (weight.mixed != nullptr || (kCenters && bias.mixed != nullptr));
    if (problem.weight_addend == 0 && !is_mixed) {
      normalize_held(std::true_type{});
    } else {
      normalize_held(std::false_type{});
    }
    if constexpr (kQuantizes) {
      quantized_share().Store(held, scale_or_bound, [](float amax) { return LargestInRow(amax); });
    }
    for_each_unheld([&](Index vector) {
      const Vec x = Vec::Load(at(kAdds ? Op::kSum : Op::kInput, vector));
      const Vec other = kAdds ? Vec{} : load_other(vector);
      Normalize<kForm, false>(problem, statistics, vector, x, weight.LoadOr(ones, vector), other)
          .Store(at(Op::kOut, vector));
    });

    if constexpr (kFits) break;
    first_row += Index{gridDim.x} * blockDim.y;
  }
}

}  // namespace infini::ops::gpu::norm
