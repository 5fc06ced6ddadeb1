#pragma once

// The tensors of one KV head of a task, as both methods see them.

#include <algorithm>
#include <cstdint>

#include "cpu/attention/schedule.h"
#include "cpu/attention/softmax_state.h"
#include "cpu/base/kernel.h"
#include "cpu/base/simd/float8.h"
#include "primitives/attention/score.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// Widens `size` elements, and pads them with zeros to whole vectors.
inline void WidenRow(const void* source, DataType dtype, int64_t stride, int size, float* target) {
  const auto widen_float8 = [&](auto zero) {
    const auto* elements = static_cast<const decltype(zero)*>(source);
    ForEachVector(size, [=](int64_t i, int count) {
      Store(target + i, LoadFloat8(elements + i * stride, stride, count));
    });
  };
  if (dtype == DataType::kFloat8E4M3) return widen_float8(Float8E4M3{});
  if (dtype == DataType::kFloat8E5M2) return widen_float8(Float8E5M2{});
  DispatchFloat(dtype, [&](auto zero) {
    const auto* elements = static_cast<const decltype(zero)*>(source);
    ForEachVector(size, [&](int64_t i, int count) {
      Store(target + i, LoadStrided(elements + i * stride, stride, count));
    });
  });
}

inline constexpr int kMostTileKeys = 128;

// Whether a copy of a tile's keys holds its values too. A mask may replace values.
inline bool KeysHoldValues(const Attention::Args& args) {
  return args.ValuesArePrefixOfKeys() && args.mask.data == nullptr;
}

class TaskView {
 public:
  TaskView(const Attention::Args& args, const AttentionTask& task)
      : TaskView(args, task, args.Resolve(task.sequence), task.first_kv_head) {}

  // `head` counts from the task's first.
  TaskView ForHead(int head) const { return {args, task, sequence, task.first_kv_head + head}; }

  // A task of `row` alone, over the keys in its window.
  AttentionTask TaskOfRow(int row) const {
    const attention::KeyRange keys = args.VisibleKeys(sequence, Query(row));
    return {task.sequence, kv_head, 1, task.first_row + row, 1, true, keys};
  }

  // `row` counts from the task's first.
  int Query(int row) const { return static_cast<int>((task.first_row + row) / args.group_size()); }
  int Head(int row) const {
    return kv_head * args.group_size() +
           static_cast<int>((task.first_row + row) % args.group_size());
  }

  char* RowOf(const attention::Operand& operand, DataType dtype, int row) const {
    const int64_t offset =
        operand.Offset(sequence.index, sequence.first_query + Query(row), Head(row));
    return static_cast<char*>(operand.data) +
           offset * static_cast<int64_t>(kDataTypeToSize.at(dtype));
  }

  // The addresses of `count` keys and values, from key `first` on.
  void Locate(int first, int count, const char** keys, const char** values) const {
    const auto size = static_cast<int64_t>(kDataTypeToSize.at(args.kv_dtype));
    attention::KeyPlace place;
    for (int i = 0; i < count; ++i, ++place.token) {
      if (i == 0 || place.token == args.kv_tokens) place = args.Locate(sequence, first + i);
      keys[i] = static_cast<const char*>(args.k.data) +
                args.k.Offset(place.entry, place.token, kv_head) * size;
      values[i] = static_cast<const char*>(args.v.data) +
                  args.v.Offset(place.entry, place.token, kv_head) * size;
    }
  }

  // A value that the mask hides from every row may be NaN, which a weight of 0 does not cancel, so
  // `stand_in`, or else a visible value, takes its place. Gives whether any is visible.
  bool ReplaceHiddenValues(int first, int count, const char** values,
                           const char* stand_in = nullptr) const {
    if (args.mask.data == nullptr) return true;
    bool is_seen[kMostTileKeys] = {};
    int seen = 0;
    for (int row = 0; row < task.num_rows && seen < count; ++row) {
      float bias[kMostTileKeys];
      LoadMask(row, first, count, bias);
      seen = 0;
      for (int i = 0; i < count; ++i) seen += is_seen[i] |= bias[i] != -kInfinity;
    }
    if (seen == 0) return false;
    if (stand_in == nullptr) stand_in = values[std::find(is_seen, is_seen + count, true) - is_seen];
    for (int i = 0; i < count; ++i) values[i] = is_seen[i] ? values[i] : stand_in;
    return true;
  }

  // Whether scores are just a positive multiple of the products.
  bool IsPlain() const { return scale > 0 && scale < kInfinity && attention::OnlyScales(args); }

  float Slope(int row) const { return args.alibi_slopes.At(sequence.index, Head(row), 0.0F); }

  // What the mask adds to the scores of `count` keys, padded with zeros to whole vectors.
  void LoadMask(int row, int first_key, int count, float* bias) const {
    const int64_t stride = args.mask.dim_stride;
    const auto size = static_cast<int64_t>(kDataTypeToSize.at(args.mask_dtype));
    const char* mask =
        static_cast<const char*>(args.mask.data) +
        (args.mask.Offset(sequence.index, Query(row), Head(row)) + first_key * stride) * size;
    if (args.mask_dtype != DataType::kBool)
      return WidenRow(mask, args.mask_dtype, stride, count, bias);
    for (int i = 0; i < RoundUp(count, kLanes); ++i) {
      bias[i] = i >= count || mask[i * stride] != 0 ? 0 : -kInfinity;
    }
  }

  // `distance` is each key's position minus its query's.
  INFINI_OPS_SIMD_INLINE Vector Score(Vector product, IntVector distance, Vector slope,
                                      Vector bias) const {
    Vector scores[] = {product};
    attention::ApplyScore<AttentionMath>(
        scores, args, scale, [&](int /*i*/) { return slope; },
        [&](int /*i*/) { return __builtin_convertvector(distance, Vector); });
    return attention::Masked(scores[0], bias);
  }

  IntVector IsInWindow(IntVector distance) const {
    return (distance >= -args.window_left) & (distance <= args.window_right);
  }

  // Writes a row from its weighted sums of values.
  void Write(int row, const float* sums, SoftmaxState state) const {
    const attention::FinishedRow<AttentionMath> finished(state, args.sinks.At(Head(row)),
                                                         args.v_scale.At(0, kv_head, 1.0F));
    DispatchFloat(args.dtype, [&](auto zero) {
      auto* out = reinterpret_cast<decltype(zero)*>(RowOf(args.out, args.dtype, row));
      const int64_t stride = args.out.dim_stride;
      ForEachVector(args.value_dim, [&](int64_t i, int count) {
        StoreStrided(out + i * stride, stride, finished.Output(Load(sums + i)), count);
      });
    });
    if (args.lse.data == nullptr) return;
    *reinterpret_cast<float*>(RowOf(args.lse, DataType::kFloat32, row)) = finished.LogSumExp();
  }

  const Attention::Args& args;
  const AttentionTask& task;
  const attention::Sequence sequence;
  const int kv_head;
  const float scale;

 private:
  TaskView(const Attention::Args& args, const AttentionTask& task,
           const attention::Sequence& sequence, int kv_head)
      : args(args),
        task(task),
        sequence(sequence),
        kv_head(kv_head),
        scale(attention::ScaleOf(args, kv_head)) {}
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
