#pragma once

// Runs the tasks of a schedule on the threads, and merges the rows that several of them share.

#include "cpu/attention/few_rows.h"
#include "cpu/attention/finish.h"
#include "cpu/attention/many_rows.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

inline void AttendWithFewRowsAndFinish(const TaskView& view) {
  const AttentionTask& task = view.task;
  const Scratch<float> memory(task.total_rows() * RowStates::FloatsPerRow(view.args.value_dim));
  const RowStates states(memory.data(), view.args.value_dim);
  AttendWithFewRows(view, states);
  for (int at = 0; at < task.total_rows(); ++at) {
    FinishRow(view.ForHead(at / task.num_rows), at % task.num_rows, states.sums(at),
              states.softmax(at));
  }
}

inline void FinishSplitRow(const TaskView& view, const SplitRow& split_row,
                           const RowStates& partials) {
  const AttentionTask& task = view.task;
  const int64_t at =
      task.first_partial_row + int64_t{split_row.head} * task.num_rows + split_row.row;
  for (int64_t split = 1; split < task.num_splits; ++split) {
    partials.Merge(at, at + split * task.total_rows());
  }
  FinishRow(view.ForHead(split_row.head), split_row.row, partials.sums(at), partials.softmax(at));
}

template <typename Unit>
void RunAttention(const Attention::Args& args) {
  const AttentionSchedule schedule(args, Unit::kFewRows, Unit::kBlockRows);
  const int64_t partial_floats = schedule.partial_rows * RowStates::FloatsPerRow(args.value_dim);
  const Scratch<float> memory(partial_floats);
  const RowStates partials(memory.data(), args.value_dim);

  const auto count = static_cast<int64_t>(schedule.tasks.size());
  ParallelForDynamic(count, schedule.is_worth_threads ? 1 : count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const TaskView view(args, schedule.tasks[i]);
      const RowStates own_partials = partials.From(view.task.first_partial_row);
      if (!view.task.has_few_rows) {
        ManyRows<Unit>(view).Run(own_partials);
      } else if (view.task.num_splits > 1) {
        AttendWithFewRows(view, own_partials);
      } else {
        AttendWithFewRowsAndFinish(view);
      }
    }
  });

  const auto rows = static_cast<int64_t>(schedule.split_rows.size());
  if (rows == 0) return;
  // Partial results lie in other cores' caches, and cost several times a plain read.
  ParallelFor(rows, GrainFor(4 * partial_floats / rows), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const SplitRow& row = schedule.split_rows[i];
      FinishSplitRow({args, schedule.first_splits[row.task]}, row, partials);
    }
  });
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
