#pragma once

// Prefill: rows go along the lanes. A block of rows computes `keys @ queries^T` and then
// `values^T @ weights`, so the softmax runs down the lanes with no reduction across them.
//
// A `Unit` does the two products, on 32-bit words of its own format:
//
//   kFewRows                Up to this many rows are better served by `AttendWithFewRows`.
//   kBlockRows, kTileKeys   The shape of `scores`, which is `[key][row]`.
//   kKeyStep                Ranges of keys are multiples of this; tiles are padded with zeros.
//   query_words(), sum_lines()
//   PackQuery(row, words), LoadTile(keys, values, count)
//   MultiplyKeys(queries, begin, end, scores)
//   StoreWeights(scores, key, even, odd)   Stores `exp` of two keys' scores; gives their sum.
//   AddValues(scores, begin, end, sums)

#include <algorithm>

#include "cpu/attention/finish.h"
#include "cpu/attention/row_states.h"
#include "cpu/attention/task_view.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

template <typename Unit>
class ManyRows {
 public:
  explicit ManyRows(const TaskView& view)
      : view_(view),
        unit_(view.args),
        num_blocks_(CeilDiv(view.task.num_rows, kBlockRows)),
        is_plain_(view.IsPlain()),
        score_unit_(is_plain_ ? view.scale : 1.0F),
        blocks_(num_blocks_),
        memory_(int64_t{num_blocks_} * (unit_.query_words() + unit_.sum_lines()) * kBlockRows),
        staging_(int64_t{kBlockRows} *
                 std::max({unit_.query_words(), unit_.sum_lines(), kTileKeys})),
        scores_(int64_t{2} * kTileKeys * kBlockRows) {}

  // `partials` takes the rows of a task that is split.
  void Run(const RowStates& partials) {
    for (int b = 0; b < num_blocks_; ++b) Start(blocks_[b], b);
    const attention::KeyRange all = view_.task.keys;
    for (int first = all.begin; first < all.end; first += kTileKeys) {
      const int count = std::min(kTileKeys, all.end - first);
      const char* keys[kTileKeys];
      const char* values[kTileKeys];
      view_.Locate(first, count, keys, values);
      if (!view_.ReplaceHiddenValues(first, count, values)) continue;
      unit_.LoadTile(keys, values, count);
      for (int b = 0; b < num_blocks_; ++b) Attend(blocks_[b], first, count);
    }
    for (int b = 0; b < num_blocks_; ++b) Finish(blocks_[b], partials);
  }

 private:
  static constexpr int kBlockRows = Unit::kBlockRows;
  static constexpr int kTileKeys = Unit::kTileKeys;
  static constexpr int kVectors = kBlockRows / kLanes;
  static_assert(kTileKeys <= kMostTileKeys);
  // A maximum may lag this far behind before the sums are rescaled, which then seldom happens.
  static constexpr float kMaximumSlack = 4;

  struct Block {
    Vector maximum[kVectors];  // In multiples of `score_unit_`.
    Vector weight[kVectors];
    Vector slope[kVectors];
    IntVector position[kVectors];
    float* queries;  // `[word][row]`
    float* sums;     // `[column][row]`
    int first_row;
    int num_rows;
    attention::KeyRange seen_by_any;
    attention::KeyRange seen_by_all;
  };

  // Rows past the task's end repeat its last one, and are never written.
  static int RowAt(const Block& block, int i) {
    return block.first_row + std::min(i, block.num_rows - 1);
  }

  void Start(Block& block, int index) {
    const int words = unit_.query_words();
    block.first_row = index * kBlockRows;
    block.num_rows = std::min(kBlockRows, view_.task.num_rows - block.first_row);
    block.queries = &memory_[int64_t{index} * (words + unit_.sum_lines()) * kBlockRows];
    block.sums = block.queries + int64_t{words} * kBlockRows;
    std::fill_n(block.sums, unit_.sum_lines() * kBlockRows, 0.0F);
    std::fill_n(block.maximum, kVectors, Broadcast(-kInfinity));
    std::fill_n(block.weight, kVectors, Vector{});
    for (int i = 0; i < kBlockRows; ++i) {
      const int row = RowAt(block, i);
      unit_.PackQuery(view_.RowOf(view_.args.q, view_.args.q_dtype, row),
                      &staging_[int64_t{i} * words]);
      block.position[i / kLanes][i % kLanes] = view_.Query(row) + view_.sequence.diagonal;
      block.slope[i / kLanes][i % kLanes] = is_plain_ ? 0 : view_.Slope(row);
    }
    TransposeWords(staging_.data(), words, kBlockRows, words, block.queries, kBlockRows);
    const int first = view_.Query(block.first_row);
    const int last = view_.Query(RowAt(block, kBlockRows));
    block.seen_by_any = view_.args.VisibleKeys(view_.sequence, first, last);
    block.seen_by_all = view_.args.VisibleKeys(view_.sequence, last, first);
    block.seen_by_all.end = std::min(block.seen_by_all.end, view_.task.keys.end);
  }

  void Attend(Block& block, int first_key, int count) {
    const int first_seen = std::max(block.seen_by_any.begin - first_key, 0);
    const int end_seen = std::min(block.seen_by_any.end - first_key, count);
    if (first_seen >= end_seen) return;
    const int begin = first_seen / Unit::kKeyStep * Unit::kKeyStep;
    const int end = RoundUp(end_seen, Unit::kKeyStep);
    unit_.MultiplyKeys(block.queries, begin, end, scores_.data());
    if (!is_plain_) Adjust(block, first_key, count, begin, end);
    Hide(block, first_key, begin, std::min(end, block.seen_by_all.begin - first_key));
    Hide(block, first_key, std::max(begin, block.seen_by_all.end - first_key), end);
    for (int v = 0; v < kVectors; ++v) Weigh(block, v, begin, end);
    unit_.AddValues(scores_.data(), begin, end, block.sums);
  }

  void Adjust(const Block& block, int first_key, int count, int begin, int end) {
    float* const bias = &scores_[int64_t{kTileKeys} * kBlockRows];
    const bool is_masked = view_.args.mask.data != nullptr;
    if (is_masked) {
      for (int i = 0; i < kBlockRows; ++i) {
        view_.LoadMask(RowAt(block, i), first_key, count, &staging_[int64_t{i} * kTileKeys]);
      }
      TransposeWords(staging_.data(), kTileKeys, kBlockRows, RoundUp(count, kLanes), bias,
                     kBlockRows);
    }
    for (int key = begin; key < std::min(end, count); ++key) {
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = key * kBlockRows + v * kLanes;
        Store(&scores_[at], view_.Score(Load(&scores_[at]), first_key + key - block.position[v],
                                        block.slope[v], is_masked ? Load(bias + at) : Vector{}));
      }
    }
  }

  void Hide(const Block& block, int first_key, int begin, int end) {
    for (int key = begin; key < end; ++key) {
      const int exists = first_key + key < view_.task.keys.end ? -1 : 0;
      for (int v = 0; v < kVectors; ++v) {
        float* const score = &scores_[key * kBlockRows + v * kLanes];
        const IntVector is_seen = view_.IsInWindow(first_key + key - block.position[v]) & exists;
        Store(score, Select(is_seen, Load(score), Broadcast(-kInfinity)));
      }
    }
  }

  void Weigh(Block& block, int v, int begin, int end) {
    float* const scores = &scores_[int64_t{v} * kLanes];
    const auto score_of = [&](int64_t key) { return Load(scores + key * kBlockRows); };
    const float unit = score_unit_;
    Vector largest = block.maximum[v];
    for (int key = begin; key < end; key += 2) {
      largest = Max(Max(score_of(key), score_of(key + 1)), largest);
    }
    if (Any((largest - block.maximum[v]) * unit > kMaximumSlack)) {
      const Vector factor = Exp((block.maximum[v] - attention::Pivot(largest)) * unit);
      for (int64_t line = 0; line < unit_.sum_lines(); ++line) {
        float* const sum = block.sums + line * kBlockRows + int64_t{v} * kLanes;
        Store(sum, Load(sum) * factor);
      }
      block.weight[v] *= factor;
      block.maximum[v] = largest;
    }
    const Vector pivot = attention::Pivot(block.maximum[v]);
    Vector weight{};
    for (int key = begin; key < end; key += 2) {
      weight += Unit::StoreWeights(scores, key, (score_of(key) - pivot) * unit,
                                   (score_of(key + 1) - pivot) * unit);
    }
    block.weight[v] += weight;
  }

  void Finish(const Block& block, const RowStates& partials) {
    const int lines = unit_.sum_lines();
    TransposeWords(block.sums, kBlockRows, lines, kBlockRows, staging_.data(), lines);
    for (int i = 0; i < block.num_rows; ++i) {
      const float* const sums = &staging_[int64_t{i} * lines];
      const SoftmaxState state{block.maximum[i / kLanes][i % kLanes] * score_unit_,
                               block.weight[i / kLanes][i % kLanes]};
      if (view_.task.num_splits > 1) {
        partials.Set(block.first_row + i, sums, state);
      } else {
        FinishRow(view_, block.first_row + i, sums, state);
      }
    }
  }

  const TaskView& view_;
  Unit unit_;
  const int num_blocks_;
  const bool is_plain_;
  const float score_unit_;  // Plain scores are scaled on their way into the exponential.
  const Scratch<Block> blocks_;
  const Scratch<float> memory_;
  const Scratch<float> staging_;
  const Scratch<float> scores_;  // And after them, the mask's.
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
