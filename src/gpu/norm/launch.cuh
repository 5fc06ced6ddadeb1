#pragma once

// Chooses the shape and the instantiation of `NormalizeRowsKernel`.

#include "gpu/norm/kernel.cuh"

namespace infini::ops::gpu::norm {

// Single elements are held in greater numbers, to keep enough loads in flight.
template <int kSize>
inline constexpr int kUsuallyHeld = kSize > 1 ? 2 : 6;

inline bool IsMixed(const Op::Args& args, const Tensor* parameter) {
  return parameter != nullptr && parameter->dtype() != args.input.dtype();
}

// Whether everything but `out` can be moved in whole vectors.
inline bool HasAlignedInputs(const Op::Args& args) {
  for (const Tensor* tensor :
       {&args.input, args.residual, args.sum, args.gate, args.weight, args.bias}) {
    if (tensor == nullptr) continue;
    if (!HasAlignedRows(*tensor, kVectorBytes)) return false;
    if (IsMixed(args, tensor) && tensor->dtype() != DataType::kFloat32) return false;
  }
  return args.input.size(-1) * args.input.element_size() % kVectorBytes == 0;
}

// How rows of `kSize`-element vectors are dealt to threads. That fixes the order of each sum, so
// it is the same whether or not the output is quantized.
template <int kSize>
struct Plan {
  Plan(const Context& context, const Op::Args& args) : rows(args.Rows()) {
    const std::int64_t vectors = Dim(args.input, -1) / kSize;
    // Two vectors each, or three if a third of the group would idle, with too few loads in flight.
    holds_three = kSize > 1 && !HasGateOrMean(args.form()) &&
                  3 * vectors < 4 * std::int64_t{ThreadsToHold(vectors, 2)};
    const int held_vectors = holds_three ? 3 : kUsuallyHeld<kSize>;
    const int group_size = ThreadsToHold(vectors, held_vectors);
    shape.block = BlockForRows(context, rows.count, group_size);
    const auto blocks = CeilDiv<std::int64_t>(rows.count, shape.block.y);
    shape.grid = GridFor(blocks);
    fits = rows.rank <= RowGrid<Op::kOperands>::kMaxRank && vectors <= held_vectors * group_size &&
           blocks == GridFor(blocks) && (HasGateOrMean(args.form()) || !IsMixed(args, args.weight));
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
               {args.weight, args.input.dtype()},
               static_cast<typename Task::Index>(width / vector_size),
               1.0F / static_cast<float>(width),
               args.eps,
               args.WeightAddend(),
               decltype(Task::rows)(rows),
               {args.bias, args.input.dtype()},
               args.activation == Activation::kSilu};
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kOther, Op::kSum}) {
    problem.data[operand] = DataAs<T>(args[operand]);
    problem.column_strides[operand] = args[operand].stride(-1);
  }
  if (args.quantization != nullptr) {
    problem.scales = DataAs<float>(args.quantization->scales);
    problem.quantizer = args.quantization->quantizer;
  }
  return problem;
}

template <typename T, Form kForm, bool kQuantizes, int kFold, int kSize>
auto FittingKernel([[maybe_unused]] const Plan<kSize>& plan) {
  if constexpr (!HasGateOrMean(kForm)) {
    if (plan.holds_three) return NormalizeRowsKernel<T, kSize, kForm, true, 3, kQuantizes, kFold>;
  }
  return NormalizeRowsKernel<T, kSize, kForm, true, 2, kQuantizes, kFold>;
}

// How far ahead of its own loads a folded kernel prefetches, for each multiprocessor: 4 MiB on an
// H100. Three times as far loses a tenth of the speed.
inline constexpr std::int64_t kPrefetchedBytes = 32 << 10;

// On an H100, folding takes 8192 quantized rows of 14336 from 60% of the copy ceiling to 92%, and
// prefetching to 100%. A small call is quicker with neither.
template <typename T, Form kForm, bool kQuantizes, int kSize>
bool LaunchFolded(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  const int group_size = static_cast<int>(plan.shape.block.x);
  const auto rows_ahead = CeilDiv<std::int64_t>(kPrefetchedBytes * FactsOf(context).multiprocessors,
                                                Dim(args.input, -1) * std::int64_t{sizeof(T)});
  if (group_size <= kWarpSize || plan.rows.rank > 1 || plan.rows.count <= 2 * rows_ahead) {
    return false;
  }
  auto problem = ProblemOf<T, true>(args, plan.rows, kSize);
  problem.group_size = group_size;
  problem.rows_ahead = static_cast<std::uint32_t>(rows_ahead);
  problem.elements_ahead = rows_ahead * plan.rows.dimensions[0].strides[Op::kInput];
  const dim3 block = BlockForRows(context, plan.rows.count, RoundUp(group_size / 2, kWarpSize));
  Launch(context, FittingKernel<T, kForm, kQuantizes, 2>(plan),
         {GridFor(CeilDiv<std::int64_t>(plan.rows.count, block.y)), block}, problem);
  return true;
}

template <typename T, Form kForm, bool kQuantizes, int kSize>
void LaunchFitting(const Context& context, const Op::Args& args, const Plan<kSize>& plan) {
  // These do the most work for each byte, so two vectors a thread leave too few loads in flight.
  if constexpr (sizeof(T) == 2 &&
                (kForm == Form::kCentered || (kForm == Form::kPlain && kQuantizes))) {
    if (LaunchFolded<T, kForm, kQuantizes>(context, args, plan)) return;
  }
  Launch(context, FittingKernel<T, kForm, kQuantizes, 1>(plan), plan.shape,
         ProblemOf<T, true>(args, plan.rows, kSize));
}

}  // namespace infini::ops::gpu::norm
