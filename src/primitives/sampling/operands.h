#pragma once

// The kinds of tensor that the sampling operators share, small enough to pass to a kernel.

#include <cstdint>

#include "core/ranked_view.h"
#include "primitives/indices.h"
#include "primitives/sampling/fraction.h"
#include "primitives/sampling/philox.h"

namespace infini::ops::sampling {

inline constexpr std::int64_t kMaxVocabulary = std::int64_t{1} << 30;

// In place of a token or a row.
inline constexpr std::int64_t kNone = -1;

inline constexpr Features kAnyFloats(kFloats, DataType::kFloat64);

// As `DispatchFloat`, or fp64.
template <typename Body>
decltype(auto) DispatchAnyFloat(DataType dtype, const Body& body) {
  if (dtype == DataType::kFloat64) return body(0.0);
  return DispatchFloat(dtype, body);
}

// `[rows, vocabulary]`, of any float dtype.
struct Logits {
  template <typename T>
  INFINI_OPS_HOST_DEVICE T* At(std::int64_t row, std::int64_t token = 0) const {
    return static_cast<T*>(data) + row * row_stride + token * token_stride;
  }

  void* data;
  DataType dtype;
  std::int64_t rows;
  std::int64_t vocabulary;
  std::int64_t row_stride;
  std::int64_t token_stride;
};

// An optional tensor with a value for each row. One value for all has stride 0.
struct Column {
  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  INFINI_OPS_HOST_DEVICE std::int64_t Integer(std::int64_t row) const {
    return LoadIndex(data, dtype, row * stride);
  }

  template <typename Number = float>
  INFINI_OPS_HOST_DEVICE Number Real(std::int64_t row) const {
    if (dtype != DataType::kFloat64) return LoadFloat(data, dtype, row * stride);
    return static_cast<Number>(static_cast<const double*>(data)[row * stride]);
  }

  // A uint64 column holds `Fraction`s already.
  INFINI_OPS_HOST_DEVICE Fraction Part(std::int64_t row) const {
    if (dtype == DataType::kUInt64) return static_cast<const Fraction*>(data)[row * stride];
    if (dtype != DataType::kFloat64) return Fraction::Of(Real(row));
    return Fraction::Of(static_cast<const double*>(data)[row * stride]);
  }

  const void* data = nullptr;
  std::int64_t stride = 0;
  DataType dtype = DataType::kInt32;
  bool on_host = false;
};

// An int32 or int64 output.
template <int kRank>
struct IndexOutput {
  IndexOutput() = default;
  explicit IndexOutput(const Tensor& tensor) : view(tensor), dtype(tensor.dtype()) {}

  template <typename... Indices>
  INFINI_OPS_HOST_DEVICE void Store(std::int64_t value, Indices... indices) const {
    if (dtype == DataType::kInt64) {
      static_cast<std::int64_t*>(view.data)[view.Offset(indices...)] = value;
    } else {
      static_cast<std::int32_t*>(view.data)[view.Offset(indices...)] =
          static_cast<std::int32_t>(value);
    }
  }

  RankedView<void, kRank> view;
  DataType dtype = DataType::kInt32;
};

// Where each row's random bits come from.
struct RandomStream {
  // The block that lies `step` after the row's offset.
  INFINI_OPS_HOST_DEVICE PhiloxBlock Block(std::int64_t row, std::uint64_t step = 0) const {
    const std::uint64_t key = seed ? seed.Integer(row) : common_seed;
    const std::uint64_t first = offset ? offset.Integer(row) : common_offset;
    return Philox(key, {first + step, seed_per_row ? 0 : static_cast<std::uint64_t>(row)});
  }

  std::uint64_t common_seed = 0;  // Each applies if its column is absent.
  std::uint64_t common_offset = 0;
  Column seed{}, offset{};
  bool seed_per_row = false;
};

}  // namespace infini::ops::sampling
