#include "core/check.h"

#include <charconv>

namespace infini::ops {
namespace {

template <typename Range>
void AppendList(std::string& text, const Range& elements) {
  constexpr std::size_t kMostShown = 24;
  text += '[';
  for (std::size_t i = 0; i < elements.size() && i < kMostShown; ++i) {
    if (i > 0) text += ", ";
    Piece(elements[i]).AppendTo(text);
  }
  text += elements.size() > kMostShown ? ", ...]" : "]";
}

std::string FloatText(double value) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, digits + sizeof(digits), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string ScalarText(const Scalar& scalar) {
  switch (scalar.kind) {
    case Scalar::Kind::kBool:
      return scalar.integer != 0 ? "True" : "False";
    case Scalar::Kind::kInt:
      return std::to_string(scalar.integer);
    case Scalar::Kind::kUInt:
      return std::to_string(static_cast<std::uint64_t>(scalar.integer));
    case Scalar::Kind::kFloat:
      return FloatText(scalar.real);
    case Scalar::Kind::kComplex:
      break;
  }
  return "(" + FloatText(scalar.real) + " + " + FloatText(scalar.imag) + "j)";
}

}  // namespace

void Piece::AppendTo(std::string& text) const {
  if (shape_ != nullptr) return AppendList(text, *shape_);
  if (strides_ != nullptr) return AppendList(text, *strides_);
  if (device_ != nullptr) {
    text += device_->ToString();
    return;
  }
  switch (value_.kind()) {
    case Value::Kind::kNone:
      text += "None";
      break;
    case Value::Kind::kTensor:
      text += Join({value_.tensor().dtype(), " ", value_.tensor().shape()});
      break;
    case Value::Kind::kScalar:
      text += ScalarText(value_.scalar());
      break;
    case Value::Kind::kString:
      text += value_.text();
      break;
    case Value::Kind::kDataType:
      text += kDataTypeToDesc.at(value_.dtype());
      break;
    case Value::Kind::kScalarList:
      AppendList(text, value_.scalars());
      break;
    case Value::Kind::kTensorList:
      AppendList(text, value_.tensors());
      break;
  }
}

std::string Join(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece& piece : pieces) piece.AppendTo(text);
  return text;
}

void Fail(Error::Kind kind, std::initializer_list<Piece> pieces) {
  throw Error(kind, Join(pieces));
}

void RequireRank(std::string_view name, const Tensor& tensor, std::size_t rank) {
  Require(tensor.ndim() == rank, name, " must have rank ", rank, ", got shape ", tensor.shape());
}

void RequireRankAtLeast(std::string_view name, const Tensor& tensor, std::size_t rank) {
  Require(tensor.ndim() >= rank, name, " must have rank ", rank, " or more, got shape ",
          tensor.shape());
}

void RequireShape(std::string_view name, const Tensor& tensor, const Tensor::Shape& shape) {
  Require(tensor.shape() == shape, name, " must have shape ", shape, ", got ", tensor.shape());
}

void RequireShape(std::string_view name, const Tensor& tensor, const Tensor::Shape& shape,
                  std::string_view source_name, const Tensor& source) {
  Require(tensor.shape() == shape, name, " must have shape ", shape, " to match ", source_name, " ",
          source.shape(), ", got ", tensor.shape());
}

void RequireDataType(std::string_view name, const Tensor& tensor,
                     std::initializer_list<DataType> allowed) {
  for (const DataType dtype : allowed) {
    if (tensor.dtype() == dtype) return;
  }
  std::string choices;
  for (const DataType* dtype = allowed.begin(); dtype != allowed.end(); ++dtype) {
    if (dtype != allowed.begin()) choices += dtype + 1 == allowed.end() ? " or " : ", ";
    choices += kDataTypeToDesc.at(*dtype);
  }
  Fail(Error::Kind::kArgumentType, name, " must have dtype ", choices, ", got ", tensor.dtype());
}

void RequireFloat(std::string_view name, const Tensor& tensor) {
  RequireDataType(name, tensor, {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32});
}

void RequireAnyFloat(std::string_view name, const Tensor& tensor) {
  RequireDataType(
      name, tensor,
      {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kFloat64});
}

void RequireIndices(std::string_view name, const Tensor& tensor) {
  RequireDataType(name, tensor, {DataType::kInt32, DataType::kInt64});
}

void RequireSameDataType(std::string_view name, const Tensor& tensor, std::string_view source_name,
                         const Tensor& source) {
  if (tensor.dtype() == source.dtype()) return;
  Fail(Error::Kind::kArgumentType, name, " must have dtype ", source.dtype(), " to match ",
       source_name, ", got ", tensor.dtype());
}

void RequireAlike(std::string_view name, const Tensor& tensor, std::string_view source_name,
                  const Tensor& source) {
  Require(tensor.shape() == source.shape(), name, " must have shape ", source.shape(), " to match ",
          source_name, ", got ", tensor.shape());
  RequireSameDataType(name, tensor, source_name, source);
}

std::size_t RequireDimension(std::string_view name, std::int64_t dim, const Tensor& tensor) {
  const auto rank = static_cast<std::int64_t>(tensor.ndim() == 0 ? 1 : tensor.ndim());
  Require(dim >= -rank && dim < rank, name, " must be in [", -rank, ", ", rank,
          ") for a tensor of shape ", tensor.shape(), ", got ", dim);
  return dim < 0 ? dim + rank : dim;
}

}  // namespace infini::ops
