#pragma once

// Writes finished rows. Rows are computed together, and a value that one of them may not see gets
// a weight of 0 there, which does not cancel NaN or infinity. So a row that holds either is
// computed again on its own, when no hidden value enters the arithmetic.

#include "cpu/attention/few_rows.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

inline bool AreFinite(const float* values, int size) {
  Vector zeros{};
  ForEachVector(size, [&](int64_t i, int count) {
    zeros = Fma(LoadPartial(values + i, count), Vector{}, zeros);
  });
  return !Any(IsNan(zeros));
}

[[gnu::cold]] inline void RedoRowAlone(const TaskView& shared, int row) {
  const AttentionTask task = shared.TaskOfRow(row);
  const TaskView view(shared.args, task);
  const Scratch<float> memory(RowStates::FloatsPerRow(view.args.value_dim));
  const RowStates state(memory.data(), view.args.value_dim);
  AttendWithFewRows(view, state);
  view.Write(0, state.sums(0), state.softmax(0));
}

inline void FinishRow(const TaskView& view, int row, const float* sums, SoftmaxState state) {
  // With no weight the row is zeros, and with a NaN one it is NaN, whatever the values.
  if (state.sum > 0 && !AreFinite(sums, view.args.value_dim)) return RedoRowAlone(view, row);
  view.Write(row, sums, state);
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
