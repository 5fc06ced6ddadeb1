#pragma once

// Chooses the shape and the instantiation of `NormalizeRowsKernel`.

#include "gpu/norm/kernel.cuh"

namespace infini::ops::gpu::norm {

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

template <typename T, bool kFits>
Problem<T, kFits> ProblemOf(const Op::Args& args, const Op::Space& rows, int vector_size) {
  using Task = Problem<T, kFits>;
  const std::int64_t width = Dim(args.input, -1);
  Task problem{{},
               nullptr,
               static_cast<typename Task::Index>(width / vector_size),
               1.0F / static_cast<float>(width),
               args.eps,
               args.WeightAddend(),
               decltype(Task::rows)(rows)};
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
  if (args.quantization != nullptr) {
    problem.scales = DataAs<float>(args.quantization->scales);
    problem.quantizer = args.quantization->quantizer;
  }
  return problem;
}

template <typename T, bool kFits, int kHeldVectors, bool kQuantizes, int kSize>
void LaunchGroups(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  Launch(context,
         args.residual != nullptr
             ? NormalizeRowsKernel<T, kSize, true, kFits, kHeldVectors, kQuantizes>
             : NormalizeRowsKernel<T, kSize, false, kFits, kHeldVectors, kQuantizes>,
         plan.shape, ProblemOf<T, kFits>(args, plan.rows, kSize));
}

template <typename T, bool kQuantizes, int kSize>
void LaunchFitting(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  if (plan.holds_three) return LaunchGroups<T, true, 3, kQuantizes>(context, args, plan);
  LaunchGroups<T, true, 2, kQuantizes>(context, args, plan);
}

}  // namespace infini::ops::gpu::norm
