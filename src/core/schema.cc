#include "core/schema.h"

#include <cctype>
#include <charconv>
#include <list>
#include <utility>

#include "core/arguments.h"
#include "core/check.h"

namespace infini::ops {

struct Schema::Storage {
  std::string text;
  std::list<std::vector<Scalar>> list_defaults;
};

namespace {

using Type = Parameter::Type;

constexpr std::pair<std::string_view, Type> kTypes[] = {
    {"Tensor", Type::kTensor}, {"Scalar", Type::kScalar},       {"int", Type::kInt},
    {"SymInt", Type::kInt},    {"float", Type::kFloat},         {"bool", Type::kBool},
    {"str", Type::kString},    {"ScalarType", Type::kDataType},
};

class Parser {
 public:
  Parser(std::string_view text, std::list<std::vector<Scalar>>& list_defaults)
      : text_(text), list_defaults_(list_defaults) {}

  bool Take(std::string_view token) {
    SkipSpaces();
    if (text_.substr(at_, token.size()) != token) return false;
    at_ += token.size();
    return true;
  }

  void Expect(std::string_view token) {
    if (!Take(token)) Refuse(Join({"'", token, "'"}));
  }

  std::string_view Word(std::string_view other_characters = "_") {
    const std::size_t start = SkipSpaces();
    while (at_ < text_.size() && (std::isalnum(static_cast<unsigned char>(text_[at_])) != 0 ||
                                  other_characters.find(text_[at_]) != std::string_view::npos)) {
      ++at_;
    }
    if (at_ == start) Refuse("a word");
    return Since(start);
  }

  Parameter NextParameter() {
    Parameter parameter;
    ReadType(parameter);
    parameter.name = Word();
    if (Take("=")) {
      const std::size_t start = SkipSpaces();
      parameter.default_value = Literal();
      parameter.default_text = Since(start);
      if (Matches(parameter, parameter.default_value) == Match::kNo) Refuse("a fitting default");
    }
    return parameter;
  }

 private:
  [[noreturn]] void Refuse(std::string_view expected) const {
    Fail(Error::Kind::kArgument, "expected ", expected, " at character ", at_, " of the schema '",
         text_, "'");
  }

  std::size_t SkipSpaces() {
    while (at_ < text_.size() && text_[at_] == ' ') ++at_;
    return at_;
  }

  std::string_view Since(std::size_t start) const {
    const std::string_view text = text_.substr(start, at_ - start);
    return text.substr(0, text.find_last_not_of(' ') + 1);
  }

  void ReadType(Parameter& parameter) {
    const std::size_t start = SkipSpaces();
    parameter.type = TypeNamed(Word());
    if (Take("(")) {
      do {
        const std::string_view set = Word();
        if (set.size() != 1 || set[0] < 'a' || set[0] > 'z') Refuse("an alias set, a to z");
        parameter.alias_sets |= 1U << (set[0] - 'a');
      } while (Take("|"));
      parameter.is_mutable = Take("!");
      Expect(")");
    }
    parameter.is_optional = Take("?");
    if (Take("[")) {
      parameter.is_list = true;
      parameter.has_optional_elements = parameter.is_optional;
      if (!Take("]")) {
        parameter.list_size = static_cast<int>(Number().integer);
        Expect("]");
      }
      parameter.is_optional = Take("?");
    }
    parameter.type_text = Since(start);
  }

  Type TypeNamed(std::string_view name) const {
    for (const auto& [type_name, type] : kTypes) {
      if (type_name == name) return type;
    }
    Refuse("a type");
  }

  Scalar Number() {
    const std::string_view word = Word("+-.");
    if (word == "True" || word == "False") return Scalar::Bool(word == "True");
    const auto parses = [&](auto& number) {
      const auto result = std::from_chars(word.data(), word.data() + word.size(), number);
      return result.ec == std::errc() && result.ptr == word.data() + word.size();
    };
    if (std::int64_t integer = 0; parses(integer)) return Scalar::Int(integer);
    if (double real = 0; parses(real)) return Scalar::Float(real);
    Refuse("a number");
  }

  Value Literal() {
    if (Take("None")) return {};
    for (const std::string_view quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const std::size_t start = std::exchange(at_, std::min(text_.find(quote, at_), text_.size()));
      const std::string_view content = text_.substr(start, at_ - start);
      Expect(quote);
      return Value(content);
    }
    if (!Take("[")) return Value(Number());
    std::vector<Scalar>& numbers = list_defaults_.emplace_back();
    while (!Take("]")) {
      if (!numbers.empty()) Expect(",");
      numbers.push_back(Number());
    }
    return Value(Span<Scalar>(numbers));
  }

  std::string_view text_;
  std::list<std::vector<Scalar>>& list_defaults_;
  std::size_t at_ = 0;
};

}  // namespace

Schema::Schema(std::string_view schema_text) : storage_(std::make_shared<Storage>()) {
  text = storage_->text = schema_text;
  Parser parser(text, storage_->list_defaults);
  name = parser.Word();
  if (parser.Take(".")) overload_name = parser.Word();
  parser.Expect("(");
  while (!parser.Take(")")) {
    if (!parameters.empty()) parser.Expect(",");
    parameters.push_back(parser.NextParameter());
    output_count = parameters.back().is_mutable ? output_count + 1 : 0;
    Require(parameters.size() <= kMaxParameters, "the schema '", text, "' has more than ",
            kMaxParameters, " parameters");
  }
}

int Schema::Find(std::string_view parameter_name) const {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].name == parameter_name) return static_cast<int>(i);
  }
  return -1;
}

}  // namespace infini::ops
