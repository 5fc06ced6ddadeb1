#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "infini/ops/value.h"

namespace infini::ops {

struct Parameter {
  enum class Type : std::int8_t { kTensor, kScalar, kInt, kFloat, kBool, kString, kDataType };

  std::string_view name;
  std::string_view type_text;     // As written, such as `Tensor(a!)?`.
  std::string_view default_text;  // Empty if there is no default.
  Value default_value;

  Type type = Type::kTensor;
  bool is_optional = false;
  bool is_list = false;
  bool has_optional_elements = false;  // `Tensor?[]`
  bool is_mutable = false;             // `Tensor(a!)`
  bool may_be_on_host = false;         // Even when the call runs on another device.
  int written_only_with = -1;          // While that parameter is none, this one is only read.
  int list_size = 0;                   // The 2 of `int[2]`, which also takes one number.
  std::uint32_t alias_sets = 0;        // One bit for each letter of `Tensor(a|b)`.

  bool has_default() const { return !default_text.empty(); }
};

// One signature in PyTorch's notation. Unlike there, a default may come before the outputs.
class Schema {
 public:
  explicit Schema(std::string_view text);

  // The position of the parameter with this name, or -1.
  int Find(std::string_view parameter_name) const;

  std::string_view text;
  std::string_view name;
  std::string_view overload_name;
  std::vector<Parameter> parameters;
  std::size_t output_count = 0;  // How many mutable parameters end the list.

 private:
  // What the views above point into; shared, so that a copy of the schema stays valid.
  struct Storage;
  std::shared_ptr<Storage> storage_;
};

}  // namespace infini::ops
