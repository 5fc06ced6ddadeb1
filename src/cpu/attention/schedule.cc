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

}  // namespace

AttentionSchedule::AttentionSchedule(const Attention::Args& args, int row_step) {
  int64_t keys_of_few = 0;
  int64_t rows_of_many = 0;
  for (int64_t index = 0; index < args.batch; ++index) {
    const attention::Sequence sequence = args.Resolve(index);
    const attention::KeyRange keys = args.VisibleKeys(sequence);
    const int64_t rows = int64_t{sequence.num_queries} * args.group_size();
    if (rows <= kFewRows) {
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
  const int64_t task_rows =
      std::max<int64_t>(
          std::min(rows_of_many / shares(kTasksOfManyPerThread), kMostRows) / row_step, 1) *
      row_step;
  is_worth_threads = rows_of_many > 0 || keys_of_few >= 2 * least_keys;

  for (int64_t index = 0; index < args.batch; ++index) {
    const attention::Sequence sequence = args.Resolve(index);
    if (int64_t{sequence.num_queries} * args.group_size() > kFewRows) {
      AddManyRows(args, sequence, task_rows);
    } else if (sequence.num_queries > 0) {
      AddFewRows(args, sequence, task_heads, split_keys);
    }
  }
}

void AttentionSchedule::AddManyRows(const Attention::Args& args,
                                    const attention::Sequence& sequence, int64_t task_rows) {
  const int64_t rows = int64_t{sequence.num_queries} * args.group_size();
  for (int head = 0; head < args.num_kv_heads; ++head) {
    for (int64_t first = (rows - 1) / task_rows * task_rows; first >= 0; first -= task_rows) {
      const int64_t end = std::min(first + task_rows, rows);
      const attention::KeyRange keys =
          args.VisibleKeys(sequence, static_cast<int>(first / args.group_size()),
                           static_cast<int>((end - 1) / args.group_size()));
      tasks.push_back(
          {sequence.index, head, 1, first, static_cast<int>(end - first), false, keys, 0, 1, 0});
    }
  }
}

void AttentionSchedule::AddFewRows(const Attention::Args& args, const attention::Sequence& sequence,
                                   int task_heads, int64_t split_keys) {
  const int rows = sequence.num_queries * args.group_size();
  const attention::KeyRange keys = args.VisibleKeys(sequence);
  const int64_t length = keys.end - keys.begin;
  const auto splits = static_cast<int>(std::max<int64_t>(CeilDiv(length, split_keys), 1));
  for (int first = 0; first < args.num_kv_heads; first += task_heads) {
    const int heads = std::min(task_heads, args.num_kv_heads - first);
    for (int head = 0; head < heads && splits > 1; ++head) {
      split_heads.push_back({static_cast<int64_t>(tasks.size()), head});
    }
    for (int split = 0; split < splits; ++split) {
      const attention::KeyRange part{keys.begin + static_cast<int>(length * split / splits),
                                     keys.begin + static_cast<int>(length * (split + 1) / splits)};
      tasks.push_back(
          {sequence.index, first, heads, 0, rows, true, part, split, splits, partial_rows});
      if (splits > 1) partial_rows += int64_t{heads} * rows;
    }
  }
}

}  // namespace infini::ops::cpu
