#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "infini/ops/value.h"

namespace infini::ops {

class Schema;
struct Parameter;

inline constexpr std::size_t kMaxParameters = 32;

// One argument, which converts to the C++ type of its parameter.
class Argument {
 public:
  Argument(const Value& value, const Parameter& parameter) : value_(value), parameter_(parameter) {}

  const Value& value() const { return value_; }

  operator Value() const&& { return value_; }
  operator Tensor() const&& { return Expect(Value::Kind::kTensor).tensor(); }
  operator Scalar() const&& { return Expect(Value::Kind::kScalar).scalar(); }
  operator double() const&& { return Expect(Value::Kind::kScalar).scalar().real; }
  operator bool() const&& { return Expect(Value::Kind::kScalar).scalar().integer != 0; }
  operator std::uint64_t() const&& { return Expect(Value::Kind::kScalar).scalar().integer; }
  operator std::int64_t() const&&;
  operator std::string_view() const&& { return Expect(Value::Kind::kString).text(); }
  operator DataType() const&&;
  operator Span<Scalar>() const&& { return value_.scalars(); }
  operator Span<Value>() const&& { return value_.tensors(); }

  // Spelled out and not `const`, so that they win over `std::optional`'s converting constructor.
  operator std::optional<Tensor>() && { return Optional<Tensor>(); }
  operator std::optional<double>() && { return Optional<double>(); }
  operator std::optional<bool>() && { return Optional<bool>(); }
  operator std::optional<std::int64_t>() && { return Optional<std::int64_t>(); }
  operator std::optional<std::uint64_t>() && { return Optional<std::uint64_t>(); }
  operator std::optional<DataType>() && { return Optional<DataType>(); }

 private:
  const Value& Expect(Value::Kind kind) const {
    if (value_.kind() != kind) FailOnKind();
    return value_;
  }

  template <typename T>
  std::optional<T> Optional() const {
    if (value_.is_none()) return std::nullopt;
    return Argument(*this).operator T();
  }

  [[noreturn]] void FailOnKind() const;

  const Value& value_;
  const Parameter& parameter_;
};

// A call as it was written: the last `keywords.size()` values have names.
struct CallSite {
  Span<Value> values;
  Span<std::string_view> keywords;
};

// From the best to the worst; overloads are told apart by count, then by type.
enum class Match : std::int8_t {
  kExact,
  kConverted,
  kWithDefaults,
  // It fits, but looks meant for another overload: the 0 in `argsort(x, 0, out)` is a dimension,
  // though it would also do for a flag.
  kDoubtful,
  kNo,
};

Match Matches(const Parameter& parameter, const Value& value);

// A call's values, one for each parameter of the schema that it matched.
class Arguments {
 public:
  // `first` is the operator's first schema. On `kNo`, `why_not` is set if it is given.
  Match Bind(const Schema& schema, const Schema& first, const CallSite& call,
             std::string* why_not = nullptr);

  const Schema& schema() const { return *schema_; }
  std::size_t size() const { return size_; }
  const Value& at(std::size_t i) const { return *values_[i]; }

  // Borrows `value`, which must suit the parameter.
  void Replace(std::size_t i, const Value& value) { values_[i] = &value; }

  // Whether the overload that matched has this parameter.
  bool Has(std::string_view name) const;

  // If this overload lacks the parameter: its default in the first schema, or none.
  Argument operator[](std::string_view name) const;

  // `Op::Args`, whose members are the first schema's parameters, from whichever overload matched.
  template <typename Op>
  typename Op::Args As() const {
    return As<typename Op::Args>(std::make_index_sequence<CountParameters(Op::kSchemas[0])>());
  }

 private:
  static constexpr std::size_t CountParameters(std::string_view schema) {
    std::size_t count = 1;
    int depth = 0;
    for (const char c : schema) {
      depth += static_cast<int>(c == '(' || c == '[') - static_cast<int>(c == ')' || c == ']');
      count += static_cast<std::size_t>(c == ',' && depth == 1);
    }
    return count;
  }

  template <typename Args, std::size_t... kIndices>
  Args As(std::index_sequence<kIndices...>) const {
    return {InFirstSchema(kIndices)...};
  }

  Argument InFirstSchema(std::size_t i) const;
  Match Place(const CallSite& call, std::size_t trailing, std::string* why_not);

  const Schema* schema_ = nullptr;
  const Schema* first_ = nullptr;
  std::size_t size_ = 0;
  const Value* values_[kMaxParameters];
};

}  // namespace infini::ops
