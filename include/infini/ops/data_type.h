#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace infini::ops {

/// The type of a tensor's elements.
enum class DataType : std::int8_t {
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kBool,
  kFloat8E4M3,  ///< The `e4m3fn` variant: no infinities, largest value 448.
  kFloat8E5M2,
};

namespace detail {

struct DataTypeFacts {
  std::string_view name;
  std::size_t size;
};

// In the order of the enumerators.
inline constexpr DataTypeFacts kDataTypes[] = {
    {"int8", 1},          {"int16", 2},       {"int32", 4},     {"int64", 8},       {"uint8", 1},
    {"uint16", 2},        {"uint32", 4},      {"uint64", 8},    {"float16", 2},     {"bfloat16", 2},
    {"float32", 4},       {"float64", 8},     {"complex64", 8}, {"complex128", 16}, {"bool", 1},
    {"float8_e4m3fn", 1}, {"float8_e5m2", 1},
};
inline constexpr std::size_t kDataTypeCount = sizeof(kDataTypes) / sizeof(kDataTypes[0]);

[[noreturn]] void FailOnUnknownDataType(std::string_view name);
[[noreturn]] void FailOnUnknownDataType(DataType dtype);

constexpr const DataTypeFacts& FactsOf(DataType dtype) {
  const auto index = static_cast<std::uint8_t>(dtype);
  if (index >= kDataTypeCount) FailOnUnknownDataType(dtype);
  return kDataTypes[index];
}

struct SizeTable {
  constexpr std::size_t at(DataType dtype) const { return FactsOf(dtype).size; }
};

struct NameTable {
  constexpr std::string_view at(DataType dtype) const { return FactsOf(dtype).name; }
};

struct DataTypeTable {
  constexpr DataType at(std::string_view name) const {
    for (std::size_t i = 0; i < kDataTypeCount; ++i) {
      if (kDataTypes[i].name == name) return static_cast<DataType>(i);
    }
    FailOnUnknownDataType(name);
  }
};

}  // namespace detail

/// `kDataTypeToSize.at(dtype)` is the size of one element in bytes.
inline constexpr detail::SizeTable kDataTypeToSize{};
/// `kDataTypeToDesc.at(dtype)` is PyTorch's name for the type, such as `"bfloat16"`.
inline constexpr detail::NameTable kDataTypeToDesc{};
/// `kStringToDataType.at(name)` is the inverse of `kDataTypeToDesc`; it throws on other names.
inline constexpr detail::DataTypeTable kStringToDataType{};

}  // namespace infini::ops
