#include "cpu/attention/schedule.h"

#include <algorithm>

#include "core/strided.h"
#include "cpu/parallel.h"

namespace infini::ops::cpu {
namespace {

constexpr int64_t kTasksPerThread = 4;
// More rows share the cost of converting a tile of keys; these still fit the L2 cache.
constexpr int64_t kMostRows = 256;
constexpr int64_t kKeyStep = 32;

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
  const int64_t shares = MaxThreads() == 1 ? 1 : kTasksPerThread * MaxThreads();
  const int64_t split_keys = RoundUp(std::max(keys_of_few / shares, least_keys), kKeyStep);
  const int64_t task_rows =
      std::max<int64_t>(std::min(rows_of_many / shares, kMostRows) / row_step, 1) * row_step;
  is_worth_threads = rows_of_many > 0 || keys_of_few >= 2 * least_keys;

  for (int64_t index = 0; index < args.batch; ++index) {
    const attention::Sequence sequence = args.Resolve(index);
    const int64_t rows = int64_t{sequence.num_queries} * args.group_size();
    for (int head = 0; head < args.num_kv_heads && rows > 0; ++head) {
      if (rows > kFewRows) {
        for (int64_t first = (rows - 1) / task_rows * task_rows; first >= 0; first -= task_rows) {
          const int64_t end = std::min(first + task_rows, rows);
          const attention::KeyRange keys =
              args.VisibleKeys(sequence, static_cast<int>(first / args.group_size()),
                               static_cast<int>((end - 1) / args.group_size()));
          tasks.push_back(
              {index, head, first, static_cast<int>(end - first), false, keys, 0, 1, 0});
        }
        continue;
      }
      const attention::KeyRange keys = args.VisibleKeys(sequence);
      const int64_t length = keys.end - keys.begin;
      const auto splits = static_cast<int>(std::max<int64_t>(CeilDiv(length, split_keys), 1));
      for (int split = 0; split < splits; ++split) {
        const attention::KeyRange part{
            keys.begin + static_cast<int>(length * split / splits),
            keys.begin + static_cast<int>(length * (split + 1) / splits)};
        tasks.push_back(
            {index, head, 0, static_cast<int>(rows), true, part, split, splits, partial_rows});
        if (splits > 1) partial_rows += rows;
      }
    }
  }
}

}  // namespace infini::ops::cpu
