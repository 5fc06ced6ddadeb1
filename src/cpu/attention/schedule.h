#pragma once

// How attention is divided among threads. A "row" is one query of one head: row `r` of a KV head
// is query `r / group_size` of the group's head `r % group_size`, so a group reads its keys once.

#include <cstdint>
#include <vector>

#include "primitives/attention/attention.h"

namespace infini::ops::cpu {

// Some rows of one sequence, over some of their keys.
struct AttentionTask {
  int64_t total_rows() const { return int64_t{num_kv_heads} * num_rows; }

  int64_t sequence;
  int first_kv_head;
  int num_kv_heads;  // More than one only with few rows.
  int64_t first_row;
  int num_rows;       // Of each KV head.
  bool has_few_rows;  // It then holds all the rows of its KV heads.
  attention::KeyRange keys;
  // Tasks that share their rows leave partial results to be merged, `[split][head][row]`.
  int num_splits = 1;
  int64_t first_partial_row = 0;
};

// A row that several tasks share.
struct SplitRow {
  int task;  // In `AttentionSchedule::first_splits`.
  int head;  // Counted from the task's first, as is the row.
  int row;
};

struct AttentionSchedule {
  // Sequences with more than `few_rows` have many, and their tasks get a multiple of `row_step`.
  AttentionSchedule(const Attention::Args& args, int few_rows, int row_step);

  std::vector<AttentionTask> tasks;  // The longest first.
  std::vector<AttentionTask> first_splits;
  std::vector<SplitRow> split_rows;
  int64_t partial_rows = 0;
  bool is_worth_threads = false;

 private:
  void AddManyRows(const Attention::Args& args, const attention::Sequence& sequence,
                   int64_t share_rows, int row_step);
  void AddFewRows(const Attention::Args& args, const attention::Sequence& sequence, int task_heads,
                  int64_t split_keys);
  void AddSplit(AttentionTask task, int64_t splits);
};

}  // namespace infini::ops::cpu
