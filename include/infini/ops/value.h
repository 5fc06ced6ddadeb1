#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "infini/ops/tensor.h"

namespace infini::ops {

/// A borrowed run of elements: how a list argument reaches an operator.
template <typename T>
class Span {
 public:
  constexpr Span() = default;
  constexpr Span(const T* data, std::size_t size) : data_(data), size_(size) {}
  Span(const std::vector<T>& values) : Span(values.data(), values.size()) {}
  template <std::size_t kSize>
  constexpr Span(const T (&values)[kSize]) : Span(values, kSize) {}

  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T* data() const { return data_; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  constexpr const T& operator[](std::size_t i) const { return data_[i]; }

 private:
  const T* data_ = nullptr;
  std::size_t size_ = 0;
};

/// A number that keeps its kind, so that a 64-bit integer stays exact.
struct Scalar {
  enum class Kind : std::int8_t { kBool, kInt, kUInt, kFloat, kComplex };

  static constexpr Scalar Bool(bool value) { return {Kind::kBool, value, value ? 1.0 : 0.0, 0}; }
  static constexpr Scalar Int(std::int64_t value) {
    return {Kind::kInt, value, static_cast<double>(value), 0};
  }
  static constexpr Scalar UInt(std::uint64_t value) {
    const auto bits = static_cast<std::int64_t>(value);
    return {bits < 0 ? Kind::kUInt : Kind::kInt, bits, static_cast<double>(value), 0};
  }
  static constexpr Scalar Float(double value) { return {Kind::kFloat, 0, value, 0}; }
  static constexpr Scalar Complex(double real, double imag) {
    return {Kind::kComplex, 0, real, imag};
  }

  constexpr bool IsIntegral() const { return kind <= Kind::kUInt; }

  Kind kind;             ///< `kUInt` only for integers of 2^63 and more.
  std::int64_t integer;  ///< The value's bits, if it is integral.
  double real;           ///< The nearest double, whatever the kind.
  double imag;
};

/// One argument of a call, borrowed from the caller. C++ and Python calls both become a list of
/// these, which is matched against the operator's schemas.
class Value {
 public:
  enum class Kind : std::int8_t {
    kNone,
    kTensor,
    kScalar,
    kString,
    kDataType,
    kScalarList,
    kTensorList,  ///< Of `Value`s, each a tensor or none.
  };

  Value() : kind_(Kind::kNone), tensor_(nullptr) {}
  explicit Value(const Tensor& tensor) : kind_(Kind::kTensor), tensor_(&tensor) {}
  explicit Value(Scalar scalar) : kind_(Kind::kScalar), scalar_(scalar) {}
  explicit Value(std::string_view text) : kind_(Kind::kString), text_(text) {}
  explicit Value(DataType dtype) : kind_(Kind::kDataType), dtype_(dtype) {}
  explicit Value(Span<Scalar> scalars) : kind_(Kind::kScalarList), scalars_(scalars) {}
  explicit Value(Span<Value> tensors) : kind_(Kind::kTensorList), tensors_(tensors) {}

  Kind kind() const { return kind_; }
  bool is_none() const { return kind_ == Kind::kNone; }

  const Tensor& tensor() const { return *tensor_; }
  const Scalar& scalar() const { return scalar_; }
  std::string_view text() const { return text_; }
  DataType dtype() const { return dtype_; }

  // An empty list has no kind of its own, and one number stands for a list of one.
  Span<Scalar> scalars() const {
    if (kind_ == Kind::kScalar) return {&scalar_, 1};
    return kind_ == Kind::kScalarList ? scalars_ : Span<Scalar>();
  }
  Span<Value> tensors() const { return kind_ == Kind::kTensorList ? tensors_ : Span<Value>(); }

 private:
  Kind kind_;
  union {
    const Tensor* tensor_;
    Scalar scalar_;
    std::string_view text_;
    DataType dtype_;
    Span<Scalar> scalars_;
    Span<Value> tensors_;
  };
};

namespace detail {

template <typename T>
inline constexpr bool kIsOptional = false;
template <typename T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <typename T, typename = void>
inline constexpr bool kIsComplex = false;
template <typename T>
inline constexpr bool kIsComplex<T, std::void_t<decltype(std::declval<T>().imag())>> = true;

template <typename T>
inline constexpr bool kIsNumber =
    std::is_arithmetic_v<T> || kIsComplex<T> || std::is_same_v<T, Scalar>;

template <typename T>
Scalar ToScalar(T number) {
  if constexpr (std::is_same_v<T, Scalar>) {
    return number;
  } else if constexpr (std::is_same_v<T, bool>) {
    return Scalar::Bool(number);
  } else if constexpr (kIsComplex<T>) {
    return Scalar::Complex(number.real(), number.imag());
  } else if constexpr (std::is_floating_point_v<T>) {
    return Scalar::Float(static_cast<double>(number));
  } else if constexpr (std::is_unsigned_v<T>) {
    return Scalar::UInt(number);
  } else {
    return Scalar::Int(number);
  }
}

// Turns one C++ argument into a `Value`, and keeps alive whatever the conversion had to make.
class Boxed {
 public:
  template <typename T>
  explicit Boxed(T& argument) {
    Set(argument);
  }
  Boxed(const Boxed&) = delete;
  Boxed& operator=(const Boxed&) = delete;

  const Value& value() const { return value_; }

 private:
  template <typename T>
  void Set(T& argument) {
    using Plain = std::remove_cv_t<T>;
    if constexpr (std::is_same_v<Plain, std::nullopt_t> || std::is_null_pointer_v<Plain>) {
      value_ = Value();
    } else if constexpr (kIsOptional<Plain>) {
      if (argument) Set(*argument);
    } else if constexpr (std::is_same_v<Plain, Tensor> || std::is_same_v<Plain, DataType>) {
      value_ = Value(argument);
    } else if constexpr (kIsTensorLike<T>) {
      value_ = Value(view_.emplace(argument));
    } else if constexpr (kIsNumber<Plain>) {
      value_ = Value(ToScalar<Plain>(argument));
    } else if constexpr (std::is_convertible_v<T&, std::string_view>) {
      value_ = Value(std::string_view(argument));
    } else if constexpr (kIsNumber<typename Plain::value_type>) {
      for (const typename Plain::value_type number : argument) scalars_.push_back(ToScalar(number));
      value_ = Value(Span<Scalar>(scalars_));
    } else {
      views_.reserve(argument.size());  // `tensors_` points into it.
      for (auto& element : argument) tensors_.push_back(ListElement(element));
      value_ = Value(Span<Value>(tensors_));
    }
  }

  template <typename T>
  Value ListElement(T& element) {
    if constexpr (kIsOptional<std::remove_cv_t<T>>) {
      return element ? ListElement(*element) : Value();
    } else {
      return Value(views_.emplace_back(element));
    }
  }

  Value value_;
  std::optional<Tensor> view_;
  std::vector<Scalar> scalars_;
  std::vector<Tensor> views_;
  std::vector<Value> tensors_;
};

}  // namespace detail
}  // namespace infini::ops
