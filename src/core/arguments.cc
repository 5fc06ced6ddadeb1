#include "core/arguments.h"

#include <algorithm>

#include "core/check.h"
#include "core/schema.h"

namespace infini::ops {
namespace {

using Type = Parameter::Type;

Match MatchesNumber(Type type, const Scalar& number) {
  const bool is_bool = number.kind == Scalar::Kind::kBool;
  switch (type) {
    case Type::kScalar:
      return Match::kExact;
    case Type::kInt:
      if (!number.IsIntegral()) return Match::kNo;
      return is_bool ? Match::kConverted : Match::kExact;
    case Type::kFloat:
      if (number.kind == Scalar::Kind::kComplex) return Match::kNo;
      return number.IsIntegral() ? Match::kConverted : Match::kExact;
    case Type::kBool:
      if (!number.IsIntegral() || (number.integer != 0 && number.integer != 1)) return Match::kNo;
      return is_bool ? Match::kExact : Match::kConverted;
    default:
      return Match::kNo;
  }
}

Match MatchesList(const Parameter& parameter, const Value& value) {
  if (value.kind() == Value::Kind::kScalar && parameter.list_size > 0) {
    return std::max(Match::kConverted, MatchesNumber(parameter.type, value.scalar()));
  }
  if (value.kind() != Value::Kind::kScalarList && value.kind() != Value::Kind::kTensorList) {
    return Match::kNo;
  }
  Match match = Match::kExact;
  for (const Scalar& number : value.scalars()) {
    match = std::max(match, MatchesNumber(parameter.type, number));
  }
  for (const Value& element : value.tensors()) {
    if (parameter.type != Type::kTensor) return Match::kNo;
    if (element.is_none() && !parameter.has_optional_elements) return Match::kNo;
  }
  return match;
}

template <typename... Pieces>
Match Mismatch(std::string* why_not, const Pieces&... pieces) {
  if (why_not != nullptr) *why_not = Join({pieces...});
  return Match::kNo;
}

// The type without its alias annotation, which says nothing to someone who passed a wrong one.
std::string PlainType(const Parameter& parameter) {
  std::string text(parameter.type_text);
  const std::size_t open = text.find('(');
  return open == std::string::npos ? text : text.erase(open, text.find(')') - open + 1);
}

}  // namespace

Argument::operator std::int64_t() const&& {
  const Scalar& number = Expect(Value::Kind::kScalar).scalar();
  Require(number.kind != Scalar::Kind::kUInt, parameter_.name, " must be below 2^63, got ", number);
  return number.integer;
}

Argument::operator DataType() const&& {
  if (value_.kind() != Value::Kind::kString) return Expect(Value::Kind::kDataType).dtype();
  for (const detail::DataTypeFacts& facts : detail::kDataTypes) {
    if (facts.name == value_.text()) return kStringToDataType.at(facts.name);
  }
  Fail(Error::Kind::kArgumentType, parameter_.name, " must name a dtype, got '", value_, "'");
}

void Argument::FailOnKind() const {
  Fail(Error::Kind::kArgumentType, parameter_.name, " must be ", PlainType(parameter_), ", got ",
       value_);
}

Match Matches(const Parameter& parameter, const Value& value) {
  if (value.is_none()) return parameter.is_optional ? Match::kExact : Match::kNo;
  if (parameter.is_list) return MatchesList(parameter, value);
  switch (value.kind()) {
    case Value::Kind::kTensor:
      return parameter.type == Type::kTensor ? Match::kExact : Match::kNo;
    case Value::Kind::kScalar:
      return MatchesNumber(parameter.type, value.scalar());
    case Value::Kind::kString:
      if (parameter.type == Type::kDataType) return Match::kConverted;
      return parameter.type == Type::kString ? Match::kExact : Match::kNo;
    case Value::Kind::kDataType:
      return parameter.type == Type::kDataType ? Match::kExact : Match::kNo;
    default:
      return Match::kNo;
  }
}

Match Arguments::Bind(const Schema& schema, const Schema& first, const CallSite& call,
                      std::string* why_not) {
  schema_ = &schema;
  first_ = &first;
  size_ = schema.parameters.size();
  if (call.values.size() > size_) {
    return Mismatch(why_not, "expected at most ", size_, " arguments, got ", call.values.size());
  }
  // A short call leaves out defaults, either just before its outputs or, as in Python, at its end.
  std::size_t trailing = schema.output_count;
  for (const std::string_view keyword : call.keywords) {
    if (schema.Find(keyword) >= static_cast<int>(size_ - schema.output_count)) trailing = 0;
  }
  const std::size_t positional = call.values.size() - call.keywords.size();
  const bool may_skip = positional < size_ && trailing > 0 && trailing <= positional;
  if (may_skip) {
    const Match match = Place(call, trailing, why_not);
    if (match != Match::kNo) return match;
  }
  // A skipping call that got as far as a wrong type has the more useful explanation.
  const bool explained = why_not != nullptr && may_skip && why_not->rfind("missing", 0) != 0;
  return Place(call, 0, explained ? nullptr : why_not);
}

// The last `trailing` positional values go to the last parameters, and the others to the first.
Match Arguments::Place(const CallSite& call, std::size_t trailing, std::string* why_not) {
  const std::size_t positional = call.values.size() - call.keywords.size();
  const std::size_t skipped = size_ - positional;
  const std::size_t leading = positional - trailing;
  for (std::size_t i = 0; i < size_; ++i) {
    if (i < leading) {
      values_[i] = &call.values[i];
    } else {
      values_[i] = i >= leading + skipped ? &call.values[i - skipped] : nullptr;
    }
  }
  for (std::size_t k = 0; k < call.keywords.size(); ++k) {
    const int i = schema_->Find(call.keywords[k]);
    if (i < 0) return Mismatch(why_not, "there is no parameter '", call.keywords[k], "'");
    if (values_[i] != nullptr) return Mismatch(why_not, call.keywords[k], " is given twice");
    values_[i] = &call.values[positional + k];
  }
  Match match = Match::kExact;
  bool number_as_flag = false;
  for (std::size_t i = 0; i < size_; ++i) {
    const Parameter& parameter = schema_->parameters[i];
    if (values_[i] == nullptr) {
      if (!parameter.has_default() && (!parameter.is_optional || call.keywords.empty())) {
        return Mismatch(why_not, "missing argument ", parameter.name);
      }
      values_[i] = &parameter.default_value;
      match = Match::kWithDefaults;
      continue;
    }
    const Match own = Matches(parameter, *values_[i]);
    number_as_flag |= own == Match::kConverted && parameter.type == Type::kBool;
    match = std::max(match, own);
    if (match == Match::kNo) {
      if (why_not == nullptr) return match;
      return Mismatch(why_not, parameter.name, " must be ", PlainType(parameter), ", got ",
                      *values_[i]);
    }
  }
  const bool is_doubtful = match == Match::kWithDefaults && number_as_flag;
  return is_doubtful ? Match::kDoubtful : match;
}

bool Arguments::Has(std::string_view name) const { return schema_->Find(name) >= 0; }

Argument Arguments::operator[](std::string_view name) const {
  if (const int i = schema_->Find(name); i >= 0) return {*values_[i], schema_->parameters[i]};
  static const Parameter kAbsent;
  const int i = first_->Find(name);
  const Parameter& parameter = i >= 0 ? first_->parameters[i] : kAbsent;
  return {parameter.default_value, parameter};
}

Argument Arguments::InFirstSchema(std::size_t i) const {
  if (schema_ == first_) return {*values_[i], schema_->parameters[i]};
  return (*this)[first_->parameters[i].name];
}

}  // namespace infini::ops
