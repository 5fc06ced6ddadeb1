#include "cpu/attention/schedule.h"

#include <algorithm>
#include <cstdlib>

#include "core/strided.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu {
namespace {

constexpr int64_t kTasksOfManyPerThread = 4;
constexpr int64_t kTasksOfFewPerThread = 2;  // Each split costs a merge.
// More rows share the cost of converting a tile of keys; these still fit the L2 cache.
constexpr int64_t kMostRows = 256;
constexpr int64_t kKeyStep = 32;

// Where a token's heads lie side by side, one head alone uses a sliver of each page of memory. A
// task of about `work` keys in all then takes several heads, over fewer keys: 1.1 to 1.4 times
// as fast on a Xeon with AMX.
int HeadsPerTask(const Attention::Args& args, int64_t work) {
  constexpr int64_t kLeastKeys = 128;
  constexpr int64_t kMostBytes = 4096;
  if (std::abs(args.k.head_stride) >= std::abs(args.k.token_stride)) return 1;
  const auto bytes = static_cast<int64_t>(std::max({args.head_dim, args.value_dim, 64}) *
                                          kDataTypeToSize.at(args.kv_dtype));
  const int64_t most = std::max<int64_t>(std::min(work / kLeastKeys, kMostBytes / bytes), 1);
  return static_cast<int>(
      CeilDiv<int64_t>(args.num_kv_heads, CeilDiv<int64_t>(args.num_kv_heads, most)));
}

// Loading a key costs about as much as using it for a few rows.
int64_t RoughCost(const AttentionTask& task) {
  constexpr int kRowsPerLoad = 8;
  return int64_t{task.keys.end - task.keys.begin} * task.num_kv_heads *
         (task.num_rows + kRowsPerLoad);
}

}  // namespace

AttentionSchedule::AttentionSchedule(const Attention::Args& args, int few_rows, int row_step) {
  int64_t keys_of_few = 0;
  int64_t rows_of_many = 0;
  for (int64_t index = 0; index < args.batch; ++index) {
    const attention::Sequence sequence = args.Resolve(index);
    const attention::KeyRange keys = args.VisibleKeys(sequence);
    const int64_t rows = int64_t{sequence.num_queries} * args.group_size();
    if (rows <= few_rows) {
      keys_of_few += int64_t{keys.end - keys.begin} * args.num_kv_heads;
    } else {
      rows_of_many += rows * args.num_kv_heads;
    }
  }
  const int64_t least_keys = GrainFor(args.head_dim + args.value_dim) / 2 + 1;
  const auto shares = [](int64_t each) { return MaxThreads() == 1 ? 1 : each * MaxThreads(); };
  const int64_t work = std::max(keys_of_few / shares(kTasksOfFewPerThread), least_keys);
  const int task_heads = HeadsPerTask(args, work);
  const int64_t split_keys = RoundUp(CeilDiv<int64_t>(work, task_heads), kKeyStep);
  const int64_t share_rows = std::max<int64_t>(rows_of_many / shares(kTasksOfManyPerThread), 1);
  is_worth_threads = rows_of_many > 0 || keys_of_few >= 2 * least_keys;

  for (int64_t index = 0; index < args.batch; ++index) {
    const attention::Sequence sequence = args.Resolve(index);
    if (int64_t{sequence.num_queries} * args.group_size() > few_rows) {
      AddManyRows(args, sequence, share_rows, row_step);
    } else if (sequence.num_queries > 0) {
      AddFewRows(args, sequence, task_heads, split_keys);
    }
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](const AttentionTask& a, const AttentionTask& b) {
    return RoughCost(a) > RoughCost(b);
  });
}

// `share_rows` over all their keys would be a fair task. Where that is few, a task takes more rows
// over a part of the keys, since each task converts all the keys that it reads.
void AttentionSchedule::AddManyRows(const Attention::Args& args,
                                    const attention::Sequence& sequence, int64_t share_rows,
                                    int row_step) {
  const int64_t rows = int64_t{sequence.num_queries} * args.group_size();
  // A split packs its queries and merges its sums. On a Xeon that pays from this many keys on.
  const int64_t least_keys = std::clamp<int64_t>(2 * rows, 128, 256);
  const auto most_splits = [&](attention::KeyRange keys) {
    return std::max<int64_t>((keys.end - keys.begin) / least_keys, 1);
  };
  const int64_t splits = std::clamp<int64_t>(std::min(rows, kMostRows) / share_rows, 1,
                                             most_splits(args.VisibleKeys(sequence)));
  const int64_t steps = CeilDiv<int64_t>(rows, row_step);
  const int64_t most_steps =
      std::min(CeilDiv<int64_t>(share_rows * splits, row_step), kMostRows / row_step);
  const int64_t task_rows = CeilDiv(steps, CeilDiv(steps, most_steps)) * row_step;
  for (int head = 0; head < args.num_kv_heads; ++head) {
    for (int64_t first = 0; first < rows; first += task_rows) {
      const int64_t end = std::min(first + task_rows, rows);
      const attention::KeyRange keys =
          args.VisibleKeys(sequence, static_cast<int>(first / args.group_size()),
                           static_cast<int>((end - 1) / args.group_size()));
      AddSplit({sequence.index, head, 1, first, static_cast<int>(end - first), false, keys},
               std::min(splits, most_splits(keys)));
    }
  }
}

void AttentionSchedule::AddFewRows(const Attention::Args& args, const attention::Sequence& sequence,
                                   int task_heads, int64_t split_keys) {
  const int rows = sequence.num_queries * args.group_size();
  const attention::KeyRange keys = args.VisibleKeys(sequence);
  const int64_t splits = std::max<int64_t>(CeilDiv<int64_t>(keys.end - keys.begin, split_keys), 1);
  for (int first = 0; first < args.num_kv_heads; first += task_heads) {
    const int heads = std::min(task_heads, args.num_kv_heads - first);
    AddSplit({sequence.index, first, heads, 0, rows, true, keys}, splits);
  }
}

// Adds `task` as that many, each with an equal part of its keys.
void AttentionSchedule::AddSplit(AttentionTask task, int64_t splits) {
  if (splits == 1) return tasks.push_back(task);
  task.num_splits = static_cast<int>(splits);
  task.first_partial_row = partial_rows;
  for (int head = 0; head < task.num_kv_heads; ++head) {
    for (int row = 0; row < task.num_rows; ++row) {
      split_rows.push_back({static_cast<int>(first_splits.size()), head, row});
    }
  }
  first_splits.push_back(task);
  const attention::KeyRange all = task.keys;
  const auto start_of = [&](int64_t split) {
    return all.begin + static_cast<int>((all.end - all.begin) * split / splits);
  };
  for (int64_t split = 0; split < splits; ++split) {
    task.keys = {start_of(split), start_of(split + 1)};
    task.first_partial_row = partial_rows;
    tasks.push_back(task);
    partial_rows += task.total_rows();
  }
}

}  // namespace infini::ops::cpu
