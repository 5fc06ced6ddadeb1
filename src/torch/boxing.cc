#include "torch/boxing.h"

#include <cstdint>
#include <optional>

#include "core/schema.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

template <typename T>
c10::IValue Numbers(const Value& value, const Parameter& parameter) {
  if (!parameter.is_list) return Argument(value, parameter).operator T();
  c10::List<T> list;
  if (value.kind() == Value::Kind::kScalar) {  // It stands for all the numbers of an `int[2]`.
    list.resize(static_cast<std::size_t>(parameter.list_size),
                Argument(value, parameter).operator T());
    return list;
  }
  list.reserve(value.scalars().size());
  for (const Scalar& number : value.scalars()) {
    list.push_back(Argument(Value(number), parameter).operator T());
  }
  return list;
}

template <typename Element>
c10::IValue Tensors(const Value& value, TensorMaker make) {
  c10::List<Element> list;
  list.reserve(value.tensors().size());
  for (const Value& element : value.tensors()) {
    list.push_back(element.is_none() ? Element() : Element(make(element.tensor())));
  }
  return list;
}

}  // namespace

c10::IValue ToIValue(const Arguments& arguments, std::size_t i, TensorMaker make) {
  const Parameter& parameter = arguments.schema().parameters[i];
  const Value& value = arguments.at(i);
  if (value.is_none()) return {};
  switch (parameter.type) {
    case Parameter::Type::kScalar:
      return ToAten(value.scalar());
    case Parameter::Type::kInt:
      return Numbers<std::int64_t>(value, parameter);
    case Parameter::Type::kFloat:
      return Numbers<double>(value, parameter);
    case Parameter::Type::kBool:
      return Numbers<bool>(value, parameter);
    case Parameter::Type::kString:
      return std::string(value.text());
    case Parameter::Type::kDataType:
      return ToScalarType(Argument(value, parameter));
    case Parameter::Type::kTensor:
      break;
  }
  if (!parameter.is_list) return make(value.tensor());
  if (parameter.has_optional_elements) return Tensors<std::optional<at::Tensor>>(value, make);
  return Tensors<at::Tensor>(value, make);
}

}  // namespace infini::ops::torch_backend
