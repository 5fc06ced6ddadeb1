// Any call of any native operator either runs within its tensors, or throws having written nothing.
// Each tensor is a heap block of exactly its size, so that AddressSanitizer sees a stray access.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <list>
#include <vector>

#include "core/dispatch.h"
#include "core/float_formats.h"

namespace infini::ops {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kFloats[] = {0, 1, 0.5F, -1, 3, 1e-30F, 3e38F, -3e38F, kInfinity, -kInfinity, kNan};
constexpr std::int64_t kIntegers[] = {0,  1,  2,         -1,        3,         4,        8,
                                      -2, 16, 1LL << 31, 1LL << 40, INT64_MAX, INT64_MIN};
constexpr std::string_view kWords[] = {"auto",     "none", "top_k_first", "fp8",
                                       "fp8_e5m2", "tanh", "joint"};

// Random arguments hardly ever pass a check, so they draw on a few sizes and one dtype.
class CallMaker {
 public:
  explicit CallMaker(FuzzedDataProvider& input) : input_(input) {
    dtype_ = input_.PickValueInArray({DataType::kFloat32, DataType::kBFloat16, DataType::kFloat16});
    for (Tensor::Size& size : sizes_)
      size = input_.PickValueInArray({2, 1, 4, 3, 0, 8, 17, 33, 70});
  }

  Value Make(const Parameter& parameter) {
    using Type = Parameter::Type;
    if (parameter.is_optional && !input_.ConsumeBool()) return {};
    if (parameter.is_list) return MakeList(parameter);
    if (parameter.type == Type::kTensor) return Value(MakeTensor());
    if (parameter.type == Type::kString) return Value(input_.PickValueInArray(kWords));
    if (parameter.type == Type::kDataType) return Value(MakeDataType());
    return Value(MakeNumber(parameter.type));
  }

  const std::list<std::vector<char>>& memory() const { return memory_; }

 private:
  Value MakeList(const Parameter& parameter) {
    std::vector<Value>& tensors = tensor_lists_.emplace_back();
    std::vector<Scalar>& numbers = number_lists_.emplace_back();
    for (int count = input_.PickValueInArray({2, 1, 0, 3}); count > 0; --count) {
      if (parameter.type == Parameter::Type::kTensor) {
        tensors.emplace_back(MakeTensor());
      } else {
        numbers.push_back(MakeNumber(parameter.type));
      }
    }
    return tensors.empty() ? Value(Span<Scalar>(numbers)) : Value(Span<Value>(tensors));
  }

  Scalar MakeNumber(Parameter::Type type) {
    if (type == Parameter::Type::kBool) return Scalar::Bool(input_.ConsumeBool());
    if (type == Parameter::Type::kFloat ||
        (type == Parameter::Type::kScalar && input_.ConsumeBool())) {
      return Scalar::Float(input_.PickValueInArray(kFloats));
    }
    return input_.ConsumeBool() ? Scalar::UInt(MakeSize())
                                : Scalar::Int(input_.PickValueInArray(kIntegers));
  }

  DataType MakeDataType() {
    const auto choice = input_.ConsumeIntegralInRange<std::size_t>(0, 3 * detail::kDataTypeCount);
    if (choice < detail::kDataTypeCount) return dtype_;
    if (choice <= 2 * detail::kDataTypeCount) return DataType::kInt32;
    return static_cast<DataType>(choice % detail::kDataTypeCount);
  }

  Tensor::Size MakeSize() {
    const Tensor::Size size = input_.PickValueInArray(sizes_);
    return input_.PickValueInArray<Tensor::Size>(
        {size, size, size, 2 * size, size + 1, size * sizes_[0]});
  }

  const Tensor& MakeTensor() {
    Tensor::Shape shape;
    const auto like = input_.ConsumeIntegralInRange<std::size_t>(0, 2 * tensors_.size());
    if (like < tensors_.size()) {
      shape = std::next(tensors_.begin(), like)->shape();
    } else {
      for (int rank = input_.PickValueInArray({2, 1, 3, 4, 0, 5}); rank > 0; --rank)
        shape.push_back(MakeSize());
    }
    while (Tensor(nullptr, shape).numel() > 20000) shape.pop_back();

    const auto step = input_.PickValueInArray<Tensor::Stride>({1, 1, 1, 2, -1, 0});
    Tensor::Strides strides = Tensor::ContiguousStrides(shape);
    for (Tensor::Stride& stride : strides) stride *= step;
    const Tensor dense(nullptr, shape, MakeDataType());
    const std::size_t count = dense.numel() == 0 ? 0 : (dense.numel() - 1) * std::abs(step) + 1;
    std::vector<char>& bytes = memory_.emplace_back(count * dense.element_size());
    Fill(bytes, dense.dtype());
    char* first =
        step < 0 && count > 0 ? &bytes[bytes.size() - dense.element_size()] : bytes.data();
    return tensors_.emplace_back(first, shape, dense.dtype(), Device(), strides);
  }

  // A short pattern that repeats. Integers may also ascend, as running totals do.
  void Fill(std::vector<char>& bytes, DataType dtype) {
    const std::size_t size = kDataTypeToSize.at(dtype);
    const auto slope = input_.ConsumeIntegralInRange<std::uint64_t>(0, 2);
    std::size_t pattern[3];
    for (std::size_t& choice : pattern) choice = input_.ConsumeIntegral<std::uint8_t>();
    for (std::size_t i = 0; i < bytes.size() / size; ++i) {
      const float real = kFloats[pattern[i % 3] % std::size(kFloats)];
      std::uint64_t bits = kIntegers[pattern[i % 3] % std::size(kIntegers)] + slope * i;
      if (dtype == DataType::kBool) bits &= 1;
      if (dtype == DataType::kFloat16) bits = FromFloat<Half>(real).bits;
      if (dtype == DataType::kBFloat16) bits = FromFloat<BFloat16>(real).bits;
      if (dtype == DataType::kFloat32) bits = BitCast<std::uint32_t>(real);
      if (dtype == DataType::kFloat64) bits = BitCast<std::uint64_t>(static_cast<double>(real));
      std::memcpy(&bytes[i * size], &bits, std::min(size, sizeof(bits)));
    }
  }

  FuzzedDataProvider& input_;
  DataType dtype_;
  Tensor::Size sizes_[5] = {};
  std::list<std::vector<char>> memory_;
  std::list<Tensor> tensors_;
  std::list<std::vector<Value>> tensor_lists_;
  std::list<std::vector<Scalar>> number_lists_;
};

void TryCall(FuzzedDataProvider& input) {
  static const std::vector<detail::OperatorEntry*> kOperators = NativeOperators();
  const auto index_below = [&](std::size_t count) {
    return input.ConsumeIntegralInRange<std::size_t>(0, count - 1);
  };
  const detail::OperatorEntry& entry = *kOperators[index_below(kOperators.size())];
  const Schema& schema = entry.schemas[index_below(entry.schemas.size())];
  const Span<Level> levels = PlatformOf({}).Levels(0);
  ForceLevel({}, LevelName(levels[index_below(levels.size())]));

  CallMaker maker(input);
  std::vector<Value> values;
  for (const Parameter& parameter : schema.parameters) values.push_back(maker.Make(parameter));
  const std::list<std::vector<char>> before = maker.memory();
  try {
    ResolvedCall(entry, {values, {}}, kNativeSlot).Execute(detail::Mode::kRun, {});
  } catch (const Error& error) {
    if (maker.memory() == before) return;
    std::fprintf(stderr, "%s wrote, and then failed: %s\n", entry.name.c_str(), error.what());
    std::abort();
  }
}

}  // namespace
}  // namespace infini::ops

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  infini::ops::TryCall(input);
  return 0;
}
