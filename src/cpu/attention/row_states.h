#pragma once

#include <algorithm>
#include <cstdint>
#include <new>

#include "cpu/attention/task_view.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// A few unfinished rows. Each has its weighted sums of values, and after them its softmax.
class RowStates {
 public:
  RowStates(float* data, int value_dim) : data_(data), stride_(FloatsPerRow(value_dim)) {}

  static int64_t FloatsPerRow(int value_dim) { return RoundUp(value_dim, kLanes) + kLanes; }

  RowStates From(int64_t row) const {
    RowStates later = *this;
    later.data_ = sums(row);
    return later;
  }

  int64_t stride() const { return stride_; }
  float* sums(int64_t row) const { return data_ + row * stride_; }
  SoftmaxState& softmax(int64_t row) const {
    return *reinterpret_cast<SoftmaxState*>(sums(row) + num_sums());
  }

  void Clear(int64_t row) const {
    std::fill_n(sums(row), num_sums(), 0.0F);
    new (sums(row) + num_sums()) SoftmaxState(SoftmaxState::Empty());
  }

  void Set(int64_t row, const float* new_sums, SoftmaxState state) const {
    std::copy_n(new_sums, num_sums(), sums(row));
    new (sums(row) + num_sums()) SoftmaxState(state);
  }

  // Restates a row for a maximum that is at least `candidate`.
  void Raise(int64_t row, float candidate) const {
    if (!(candidate > softmax(row).max)) return;
    SoftmaxState raised{candidate, 0.0F};
    const float factor = raised.Add(softmax(row));
    softmax(row) = raised;
    for (int64_t i = 0; i < num_sums(); i += kLanes) {
      Store(sums(row) + i, Load(sums(row) + i) * factor);
    }
  }

  void Merge(int64_t row, int64_t other) const {
    Raise(row, softmax(other).max);
    const Vector factor = Broadcast(softmax(row).Add(softmax(other)));
    for (int64_t i = 0; i < num_sums(); i += kLanes) {
      Store(sums(row) + i, Fma(Load(sums(other) + i), factor, Load(sums(row) + i)));
    }
  }

 private:
  int64_t num_sums() const { return stride_ - kLanes; }

  float* data_;
  int64_t stride_;
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
