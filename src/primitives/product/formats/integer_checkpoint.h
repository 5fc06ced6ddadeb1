#pragma once

// Where each kind of checkpoint keeps the codes, scales and zero points of an integer weight.

#include <cstdint>

#include "primitives/product/formats/format.h"

namespace infini::ops {

// Codes and zero points are fields of `kBits` in int32 words, the lowest first.
template <int kBits>
class IntegerCheckpoint {
 public:
  static constexpr int kPerWord = 32 / kBits;

  INFINI_OPS_HOST_DEVICE IntegerCheckpoint(const Checkpoint& checkpoint, int64_t expert)
      : stored_(checkpoint), expert_(expert) {}

  INFINI_OPS_HOST_DEVICE unsigned Code(int row, int column) const {
    switch (stored_.source) {
      case Source::kPlain:
        return Field(stored_.codes, row, column / kPerWord, column % kPerWord);
      case Source::kGptq:
      case Source::kGptqV2:
        return Field(stored_.codes, column / kPerWord, row, column % kPerWord);
      case Source::kAwq:
        return Field(stored_.codes, column, row / kPerWord, AwqField(row));
    }
    return 0;
  }

  INFINI_OPS_HOST_DEVICE unsigned ZeroPoint(int row, int group) const {
    switch (stored_.source) {
      case Source::kPlain:
        return Field(stored_.zero_points, row / kPerWord, group, row % kPerWord);
      case Source::kGptq:  // It stores one less.
        return (Field(stored_.zero_points, group, row / kPerWord, row % kPerWord) + 1) & kMask;
      case Source::kGptqV2:
        return Field(stored_.zero_points, group, row / kPerWord, row % kPerWord);
      case Source::kAwq:
        return Field(stored_.zero_points, group, row / kPerWord, AwqField(row));
    }
    return 0;
  }

  // The bits of an fp16 or bf16.
  INFINI_OPS_HOST_DEVICE std::uint16_t Scale(int row, int group) const {
    switch (stored_.source) {
      case Source::kPlain:
        return *stored_.scales.At<const std::uint16_t>(expert_, row, group);
      case Source::kGptq:
      case Source::kGptqV2:
      case Source::kAwq:
        return *stored_.scales.At<const std::uint16_t>(expert_, group, row);
    }
    return 0;
  }

 private:
  using Source = Checkpoint::Source;
  static constexpr unsigned kMask = (1U << kBits) - 1;

  // The even rows fill the low half of a word, and the odd ones the high half.
  INFINI_OPS_HOST_DEVICE static int AwqField(int row) {
    return row % kPerWord / 2 + row % 2 * (kPerWord / 2);
  }

  INFINI_OPS_HOST_DEVICE unsigned Field(const MatrixView& words, int i, int j, int field) const {
    return *words.At<const std::uint32_t>(expert_, i, j) >> (kBits * field) & kMask;
  }

  const Checkpoint& stored_;
  int64_t expert_;
};

}  // namespace infini::ops
