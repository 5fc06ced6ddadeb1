#pragma once

// Runs the tasks of a schedule on the threads, and merges the rows that several of them share.

#include "cpu/attention/few_rows.h"
#include "cpu/attention/finish.h"
#include "cpu/attention/many_rows.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// `states` is `[split][head][row]`.
inline void FinishFewRows(const TaskView& view, int head, const RowStates& states) {
  const AttentionTask& task = view.task;
  for (int row = 0; row < task.num_rows; ++row) {
    const int at = head * task.num_rows + row;
    for (int64_t split = 1; split < task.num_splits; ++split) {
      states.Merge(at, split * task.num_kv_heads * task.num_rows + at);
    }
    FinishRow(view.ForHead(head), row, states.sums(at), states.softmax(at));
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
        const Scratch<float> memory(state_floats * view.task.num_kv_heads * view.task.num_rows);
        const RowStates states(memory.data(), args.value_dim);
        AttendWithFewRows(view, states);
        for (int head = 0; head < view.task.num_kv_heads; ++head) FinishFewRows(view, head, states);
      }
    }
  });

  const auto heads = static_cast<int64_t>(schedule.split_heads.size());
  if (heads == 0) return;
  // Partial results lie in other cores' caches, and cost several times a plain read.
  const int64_t grain = GrainFor(4 * schedule.partial_rows * state_floats / heads);
  ParallelFor(heads, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const AttentionTask& task = schedule.tasks[schedule.split_heads[i].first_task];
      FinishFewRows({args, task}, schedule.split_heads[i].head, partials_of(task));
    }
  });
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
