#include "python/torch_overload.h"

#include <algorithm>

#include "python/torch_tensor.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

using Fit = TorchOverload::Fit;
using Kind = TorchArgument::Kind;
using Type = Parameter::Type;

Kind KindOfElement(const TorchState& torch, nb::handle object, bool& requires_grad) {
  PyObject* const raw = object.ptr();
  if (object.is_none()) return Kind::kNone;
  if (PyBool_Check(raw)) return Kind::kBool;
  if (PyFloat_CheckExact(raw)) return Kind::kFloat;
  if (PyUnicode_CheckExact(raw)) return Kind::kString;
  if (PyLong_CheckExact(raw)) {
    int overflow = 0;
    PyLong_AsLongLongAndOverflow(raw, &overflow);
    return overflow == 0 ? Kind::kInt : Kind::kOther;
  }
  if (!torch.IsTensor(object)) return torch.IsDataType(object) ? Kind::kDataType : Kind::kOther;
  const TorchTensor tensor(object);
  if (!tensor.IsOpen() || tensor.IsMeta()) return Kind::kOther;
  requires_grad |= tensor.RequiresGrad();
  return Kind::kTensor;
}

Kind KindOfList(const TorchState& torch, nb::handle list, bool& requires_grad) {
  Kind kind = Kind::kEmptyList;
  for (const nb::handle element : list) {
    const Kind own = KindOfElement(torch, element, requires_grad);
    const Kind list_of_own = own == Kind::kInt      ? Kind::kInts
                             : own == Kind::kFloat  ? Kind::kFloats
                             : own == Kind::kTensor ? Kind::kTensors
                                                    : Kind::kOther;
    if (kind != Kind::kEmptyList && kind != list_of_own) return Kind::kOther;
    kind = list_of_own;
  }
  return kind;
}

// Whether PyTorch passes the argument on with its value unchanged. Lists of outputs are left to it.
bool Takes(const Parameter& parameter, Kind kind) {
  if (kind == Kind::kNone) return parameter.is_optional;
  if (parameter.is_list && kind == Kind::kEmptyList) return true;
  switch (parameter.type) {
    case Type::kTensor:
      if (parameter.is_list) return kind == Kind::kTensors && !parameter.is_mutable;
      return kind == Kind::kTensor;
    case Type::kInt:
      return kind == (parameter.is_list ? Kind::kInts : Kind::kInt);
    case Type::kFloat:
      if (parameter.is_list) return kind == Kind::kFloats || kind == Kind::kInts;
      return kind == Kind::kFloat || kind == Kind::kInt;
    case Type::kScalar:
      return kind == Kind::kFloat || kind == Kind::kInt || kind == Kind::kBool;
    case Type::kBool:
      return kind == Kind::kBool;
    case Type::kString:
      return kind == Kind::kString;
    case Type::kDataType:
      return kind == Kind::kDataType;
  }
  return false;
}

// PyTorch converts much, such as a tensor to a number and `None` to an undefined tensor. So only
// the mismatches that tell our overloads apart count as sure.
Fit FitOf(const Parameter& parameter, Kind kind) {
  if (Takes(parameter, kind)) return Fit::kYes;
  if (parameter.type == Type::kString || kind == Kind::kString) return Fit::kNo;
  const bool wants_tensor = parameter.type == Type::kTensor && !parameter.is_list;
  return wants_tensor && kind != Kind::kNone ? Fit::kNo : Fit::kUnsure;
}

// -1 if there is no such parameter.
int PositionOf(const Schema& schema, nb::handle keyword) {
  Py_ssize_t size = 0;
  const char* const name = PyUnicode_AsUTF8AndSize(keyword.ptr(), &size);
  if (name == nullptr) throw nb::python_error();
  return schema.Find({name, static_cast<std::size_t>(size)});
}

}  // namespace

TorchArgument TorchArgument::Of(const TorchState& torch, nb::handle object) {
  const bool is_list = PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr());
  TorchArgument argument{};
  argument.kind = (is_list ? KindOfList : KindOfElement)(torch, object, argument.requires_grad);
  return argument;
}

TorchOverload::TorchOverload(std::string_view schema) : schema_(schema), names_{nb::tuple()} {
  nb::list names;
  for (const Parameter& parameter : schema_.parameters) {
    if (!parameter.has_default()) required_ |= std::uint64_t{1} << names.size();
    names.append(nb::str(parameter.name.data(), parameter.name.size()));
    names_.push_back(nb::tuple(names));
  }
}

Fit TorchOverload::Bind(TorchArgument* arguments, std::size_t count, nb::handle keywords) const {
  if (count > schema_.parameters.size()) return Fit::kNo;
  const std::size_t positional = count - (keywords.is_valid() ? nb::len(keywords) : 0);
  Fit fit = Fit::kYes;
  std::uint64_t given = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const int position =
        i < positional ? static_cast<int>(i) : PositionOf(schema_, keywords[i - positional]);
    if (position < 0 || (given >> position & 1) != 0) return Fit::kNo;
    given |= std::uint64_t{1} << position;
    const Parameter& parameter = schema_.parameters[position];
    arguments[i].is_mutable = parameter.is_mutable;
    fit = std::max(fit, FitOf(parameter, arguments[i].kind));
  }
  return (required_ & ~given) == 0 ? fit : Fit::kNo;
}

}  // namespace infini::ops::python
