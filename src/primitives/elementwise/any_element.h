#pragma once

// Elements whose dtype is known only at run time, on the host and on GPUs. Going through `Scalar`
// converts between any two dtypes with one load and one store for each.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/features.h"
#include "core/float_formats.h"
#include "infini/ops/value.h"

namespace infini::ops {

// The dtypes that `LoadElement` and `StoreElement` know.
inline constexpr Features kElementTypes(kIntegers, DataType::kBool, kFloat8s, kFloats,
                                        DataType::kFloat64, kComplexNumbers);

// `Scalar` without fp64, which some GPUs lack. It is exact between any two narrower dtypes.
struct NarrowScalar {
  Scalar::Kind kind;
  std::int64_t integer;
  float real;
  float imag;
};

namespace detail {

template <typename T>
INFINI_OPS_HOST_DEVICE T Read(const void* data, std::int64_t index) {
  return static_cast<const T*>(data)[index];
}

template <typename T, typename From>
INFINI_OPS_HOST_DEVICE void Write(void* data, std::int64_t index, From value) {
  static_cast<T*>(data)[index] = static_cast<T>(value);
}

template <typename Number, typename Integer>
INFINI_OPS_HOST_DEVICE Number Whole(Integer value) {
  const auto kind =
      std::is_same_v<Integer, std::uint64_t> ? Scalar::Kind::kUInt : Scalar::Kind::kInt;
  return {kind, static_cast<std::int64_t>(value), static_cast<decltype(Number::real)>(value), 0};
}

template <typename Number, typename Float>
INFINI_OPS_HOST_DEVICE Number Inexact(Float real, Float imag = 0) {
  using Real = decltype(Number::real);
  return {Scalar::Kind::kComplex, 0, static_cast<Real>(real), static_cast<Real>(imag)};
}

// A float without its fraction; 0 if 64 bits cannot hold it.
template <typename Number>
INFINI_OPS_HOST_DEVICE std::uint64_t IntegerBits(const Number& value) {
  if (value.kind <= Scalar::Kind::kUInt) return value.integer;
  if (value.real >= 0) return value.real < 0x1p64F ? static_cast<std::uint64_t>(value.real) : 0;
  return value.real >= -0x1p63F ? static_cast<std::int64_t>(value.real) : 0;
}

// A 64-bit integer does not go through `real`, which would round it twice.
template <typename Number>
INFINI_OPS_HOST_DEVICE float NearestFloat(const Number& value) {
  if (value.kind == Scalar::Kind::kInt) return static_cast<float>(value.integer);
  if (value.kind != Scalar::Kind::kUInt) return static_cast<float>(value.real);
  return static_cast<float>(static_cast<std::uint64_t>(value.integer));
}

}  // namespace detail

template <typename Number = Scalar>
INFINI_OPS_HOST_DEVICE Number LoadElement(const void* data, DataType dtype, std::int64_t index) {
  using detail::Inexact, detail::Read, detail::Whole;
  switch (dtype) {
    case DataType::kInt8:
      return Whole<Number>(Read<std::int8_t>(data, index));
    case DataType::kInt16:
      return Whole<Number>(Read<std::int16_t>(data, index));
    case DataType::kInt32:
      return Whole<Number>(Read<std::int32_t>(data, index));
    case DataType::kInt64:
      return Whole<Number>(Read<std::int64_t>(data, index));
    case DataType::kUInt8:
      return Whole<Number>(Read<std::uint8_t>(data, index));
    case DataType::kUInt16:
      return Whole<Number>(Read<std::uint16_t>(data, index));
    case DataType::kUInt32:
      return Whole<Number>(Read<std::uint32_t>(data, index));
    case DataType::kUInt64:
      return Whole<Number>(Read<std::uint64_t>(data, index));
    case DataType::kBool:
      return Whole<Number>(Read<std::uint8_t>(data, index) != 0 ? 1 : 0);
    case DataType::kFloat8E4M3:
      return Inexact<Number>(ToFloat(Read<Float8E4M3>(data, index)));
    case DataType::kFloat8E5M2:
      return Inexact<Number>(ToFloat(Read<Float8E5M2>(data, index)));
    case DataType::kFloat16:
      return Inexact<Number>(ToFloat(Read<Half>(data, index)));
    case DataType::kBFloat16:
      return Inexact<Number>(ToFloat(Read<BFloat16>(data, index)));
    case DataType::kFloat32:
      return Inexact<Number>(Read<float>(data, index));
    case DataType::kFloat64:
      return Inexact<Number>(Read<double>(data, index));
    case DataType::kComplex64:
      return Inexact<Number>(Read<float>(data, 2 * index), Read<float>(data, 2 * index + 1));
    case DataType::kComplex128:
      return Inexact<Number>(Read<double>(data, 2 * index), Read<double>(data, 2 * index + 1));
  }
  return Inexact<Number>(NAN);
}

// Converts as PyTorch does, which reaches the narrow floats by way of `float`.
template <typename Number>
INFINI_OPS_HOST_DEVICE void StoreElement(void* data, DataType dtype, std::int64_t index,
                                         const Number& value) {
  using detail::IntegerBits, detail::NearestFloat, detail::Write;
  switch (dtype) {
    case DataType::kInt8:
    case DataType::kUInt8:
      return Write<std::uint8_t>(data, index, IntegerBits(value));
    case DataType::kInt16:
    case DataType::kUInt16:
      return Write<std::uint16_t>(data, index, IntegerBits(value));
    case DataType::kInt32:
    case DataType::kUInt32:
      return Write<std::uint32_t>(data, index, IntegerBits(value));
    case DataType::kInt64:
    case DataType::kUInt64:
      return Write<std::uint64_t>(data, index, IntegerBits(value));
    case DataType::kBool:
      return Write<std::uint8_t>(data, index, value.real != 0 || value.imag != 0);
    case DataType::kFloat8E4M3:
      return Write<Float8E4M3>(data, index, FromFloat<Float8E4M3>(NearestFloat(value)));
    case DataType::kFloat8E5M2:
      return Write<Float8E5M2>(data, index, FromFloat<Float8E5M2>(NearestFloat(value)));
    case DataType::kFloat16:
      return Write<Half>(data, index, FromFloat<Half>(NearestFloat(value)));
    case DataType::kBFloat16:
      return Write<BFloat16>(data, index, FromFloat<BFloat16>(NearestFloat(value)));
    case DataType::kFloat32:
      return Write<float>(data, index, NearestFloat(value));
    case DataType::kFloat64:
      return Write<double>(data, index, value.real);
    case DataType::kComplex64:
      Write<float>(data, 2 * index, NearestFloat(value));
      return Write<float>(data, 2 * index + 1, value.imag);
    case DataType::kComplex128:
      Write<double>(data, 2 * index, value.real);
      return Write<double>(data, 2 * index + 1, value.imag);
  }
}

// One element of any dtype, as it lies in memory.
struct ElementBytes {
  ElementBytes(const Scalar& value, DataType dtype) { StoreElement(bytes, dtype, 0, value); }

  alignas(double) unsigned char bytes[2 * sizeof(double)] = {};
};

}  // namespace infini::ops
