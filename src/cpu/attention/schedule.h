#pragma once

// How attention is divided among threads. A "row" is one query of one head: row `r` of a KV head
// is query `r / group_size` of the group's head `r % group_size`, so a group reads its keys once.

#include <cstdint>
#include <vector>

#include "primitives/attention/attention.h"

namespace infini::ops::cpu {

// Up to this many rows are too few to fill vectors, so their keys go along the lanes instead.
inline constexpr int kFewRows = 24;

// Some rows of one sequence, over some of their keys.
struct AttentionTask {
  int64_t sequence;
  int first_kv_head;
  int num_kv_heads;  // More than one only with few rows.
  int64_t first_row;
  int num_rows;       // Of each KV head.
  bool has_few_rows;  // It then holds all the rows of its KV heads.
  attention::KeyRange keys;
  // Tasks that share their rows follow one another, and leave partial results to be merged.
  int split;
  int num_splits;
  int64_t first_partial_row;
};

// A KV head whose rows several tasks share.
struct SplitHead {
  int64_t first_task;
  int head;  // Counted from the task's first.
};

struct AttentionSchedule {
  // Tasks with many rows get a multiple of `row_step`.
  AttentionSchedule(const Attention::Args& args, int row_step);

  std::vector<AttentionTask> tasks;  // Within a head, the longest first.
  std::vector<SplitHead> split_heads;
  int64_t partial_rows = 0;
  bool is_worth_threads = false;

 private:
  void AddManyRows(const Attention::Args& args, const attention::Sequence& sequence,
                   int64_t task_rows);
  void AddFewRows(const Attention::Args& args, const attention::Sequence& sequence, int task_heads,
                  int64_t split_keys);
};

}  // namespace infini::ops::cpu
