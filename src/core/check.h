#pragma once

// Refusing arguments. A message is a list of pieces, put into words only on failure; the
// dispatcher adds the name of the operator that was called.

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/views.h"
#include "infini/ops/error.h"
#include "infini/ops/tensor.h"
#include "infini/ops/value.h"

namespace infini::ops {

// Text, a number, a dtype, a device, a shape, strides, or a tensor (as `float32 [8, 4096]`).
class Piece {
 public:
  Piece(const char* text) : Piece(std::string_view(text)) {}
  Piece(const std::string& text) : Piece(std::string_view(text)) {}
  Piece(std::string_view text) : value_(text) {}
  Piece(DataType dtype) : value_(dtype) {}
  Piece(const Value& value) : value_(value) {}
  Piece(const Tensor& tensor) : value_(tensor) {}
  Piece(const Scalar& scalar) : value_(scalar) {}
  Piece(Span<Scalar> scalars) : value_(scalars) {}
  Piece(const Device& device) : device_(&device) {}
  Piece(const Tensor::Shape& shape) : shape_(&shape) {}
  Piece(const Tensor::Strides& strides) : strides_(&strides) {}
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  Piece(T number) : value_(detail::ToScalar(number)) {}

  void AppendTo(std::string& text) const;

 private:
  Value value_;
  const Device* device_ = nullptr;
  const Tensor::Shape* shape_ = nullptr;
  const Tensor::Strides* strides_ = nullptr;
};

// An argument with the name that the operator being called gives it.
struct Named {
  const char* name;
  const Tensor& tensor;
};

std::string Join(std::initializer_list<Piece> pieces);

[[noreturn]] void Fail(Error::Kind kind, std::initializer_list<Piece> pieces);

template <typename... Pieces>
[[noreturn]] __attribute__((noinline, cold)) void Fail(Error::Kind kind, const Pieces&... pieces) {
  Fail(kind, {Piece(pieces)...});
}

template <typename... Pieces>
void Require(bool condition, const Pieces&... pieces) {
  if (!condition) Fail(Error::Kind::kArgument, pieces...);
}

// For an index read on the CPU: `name` holds `index`, which must be in `[0, limit)`.
inline void RequireIndex(std::string_view name, std::int64_t index, std::int64_t limit) {
  if (index < 0 || index >= limit) {
    Fail(Error::Kind::kBadIndex, name, " holds ", index, ", which is out of range [0, ", limit,
         ")");
  }
}

void RequireRank(std::string_view name, const Tensor& tensor, std::size_t rank);
void RequireRankAtLeast(std::string_view name, const Tensor& tensor, std::size_t rank);

void RequireShape(std::string_view name, const Tensor& tensor, const Tensor::Shape& shape);
// The message adds "to match `source_name` [...]".
void RequireShape(std::string_view name, const Tensor& tensor, const Tensor::Shape& shape,
                  std::string_view source_name, const Tensor& source);

void RequireDataType(std::string_view name, const Tensor& tensor,
                     std::initializer_list<DataType> allowed);
void RequireFloat(std::string_view name, const Tensor& tensor);     // fp16, bf16 or fp32
void RequireAnyFloat(std::string_view name, const Tensor& tensor);  // fp64 too
void RequireIndices(std::string_view name, const Tensor& tensor);   // int32 or int64

void RequireSameDataType(std::string_view name, const Tensor& tensor, std::string_view source_name,
                         const Tensor& source);
// The same shape and dtype.
void RequireAlike(std::string_view name, const Tensor& tensor, std::string_view source_name,
                  const Tensor& source);

// Gives `dim` counted from the front. As in PyTorch, a tensor of rank 0 takes 0 and -1.
std::size_t RequireDimension(std::string_view name, std::int64_t dim, const Tensor& tensor);

}  // namespace infini::ops
