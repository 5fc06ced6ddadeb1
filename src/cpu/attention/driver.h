#pragma once

#include "cpu/attention/few_rows.h"
#include "cpu/attention/many_rows.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

inline void FinishFewRows(const TaskView& view, const RowStates& states) {
  const int rows = view.task.num_rows;
  for (int row = 0; row < rows; ++row) {
    for (int64_t split = 1; split < view.task.num_splits; ++split)
      states.Merge(row, split * rows + row);
    view.Finish(row, states.sums(row), states.maximum(row), states.weight(row));
  }
}

template <typename Unit>
void RunAttention(const Attention::Args& args) {
  const AttentionSchedule schedule(args, Unit::kBlockRows);
  const int64_t state_floats = RowStates::FloatsPerRow(args.value_dim);
  const Scratch<float> partials(schedule.partial_rows * state_floats);
  const auto partials_of = [&](const AttentionTask& task) {
    return RowStates(&partials[task.first_partial_row * state_floats], args.value_dim);
  };

  const auto count = static_cast<int64_t>(schedule.tasks.size());
  ParallelForDynamic(count, schedule.is_worth_threads ? 1 : count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const TaskView view(args, schedule.tasks[i]);
      if (!view.task.has_few_rows) {
        ManyRows<Unit>(view).Run();
      } else if (view.task.num_splits > 1) {
        AttendWithFewRows(view, partials_of(view.task));
      } else {
        const Scratch<float> memory(view.task.num_rows * state_floats);
        const RowStates states(memory.data(), args.value_dim);
        AttendWithFewRows(view, states);
        FinishFewRows(view, states);
      }
    }
  });

  // There are only a few partial results per thread.
  for (const AttentionTask& task : schedule.tasks) {
    if (task.num_splits > 1 && task.split == 0) FinishFewRows({args, task}, partials_of(task));
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
