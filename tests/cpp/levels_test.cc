// Holds each level of this CPU against the baseline kernels. Python's tables do more where they
// run; this also runs on an emulated Arm.

#include <gtest/gtest.h>
#include <infini/ops.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "core/float_formats.h"
#include "core/platform.h"

namespace infini::ops {
namespace {

constexpr DataType kFloatTypes[] = {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16};

// A contiguous tensor that owns its memory.
class Array {
 public:
  Array(const Tensor::Shape& shape, DataType dtype)
      : words_((Tensor(nullptr, shape).numel() * kDataTypeToSize.at(dtype) + 7) / 8),
        tensor_(words_.data(), shape, dtype) {}
  Array(Array&&) = default;

  const Tensor& operator*() const { return tensor_; }

  template <typename T>
  T* data() {
    return reinterpret_cast<T*>(words_.data());
  }

  Array To(DataType dtype) const {
    Array converted(tensor_.shape(), dtype);
    Cast::Call(tensor_, *converted);
    return converted;
  }

 private:
  std::vector<std::uint64_t> words_;
  Tensor tensor_;
};

class Levels : public testing::Test {
 protected:
  void SetUp() override { ForceLevel(Device(), "baseline"); }
  void TearDown() override { ForceLevel(Device(), std::nullopt); }

  // Between -1 and 1. Rounding them to int8 by runs of 32 changes none.
  Array Random(const Tensor::Shape& shape, DataType dtype) {
    Array values(shape, DataType::kFloat32);
    for (std::size_t i = 0; i < (*values).numel(); ++i) {
      const int code = i % shape.back() % 32 == 0 ? 127 : static_cast<int>(random_() % 255) - 127;
      values.data<float>()[i] = static_cast<float>(code) / 128;
    }
    return values.To(dtype);
  }

  // `odd_mask` can keep the fp16 scales among them finite.
  Array RandomBytes(const Tensor::Shape& shape, DataType dtype, unsigned odd_mask = 0xff) {
    Array bytes(shape, dtype);
    for (std::size_t i = 0; i < (*bytes).numel(); ++i) {
      bytes.data<std::uint8_t>()[i] = random_() & (i % 2 == 0 ? 0xff : odd_mask);
    }
    return bytes;
  }

  using Call = std::function<void(const Tensor& out)>;

  // Every level's `call` gives what the baseline's `reference` does, within `steps` roundings of
  // the largest result.
  static void ExpectAsBaseline(const Tensor::Shape& shape, DataType dtype, const Call& call,
                               const Call& reference = nullptr, float steps = 1) {
    const auto result = [&](std::string_view level, const Call& of) {
      const Array out(shape, dtype);
      ForceLevel(Device(), level);
      of(*out);
      ForceLevel(Device(), "baseline");
      Array wide = out.To(DataType::kFloat32);
      return std::vector<float>(wide.data<float>(), wide.data<float>() + (*wide).numel());
    };
    const std::vector<float> expected = result("baseline", reference ? reference : call);
    float largest = 0;
    for (const float value : expected) largest = std::max(largest, std::abs(value));
    ASSERT_GT(largest, 0);
    // fp32 is allowed the roundings of a sum.
    const float step = dtype == DataType::kBFloat16  ? 0x1p-7F
                       : dtype == DataType::kFloat16 ? 0x1p-10F
                                                     : 0x1p-18F;
    for (const Level level : PlatformOf(Device()).Levels(0)) {
      const std::vector<float> got = result(LevelName(level), call);
      for (std::size_t i = 0; i < got.size(); ++i) {
        if (got[i] == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]))) continue;
        ASSERT_NEAR(got[i], expected[i], steps == 0 ? 0 : steps * step * largest)
            << LevelName(level) << ", " << kDataTypeToDesc.at(dtype) << ", element " << i;
      }
    }
  }

  void ExpectPackedProducts(const Array& packed, const char* format, Tensor::Size k) {
    const Tensor::Size n = (*packed).size(0);
    const Array weight({n, k}, DataType::kFloat32);
    Dequantize::Call(*packed, std::nullopt, format, *weight);
    for (const Tensor::Size m : {1, 7}) {
      const Array input = Random({m, k}, DataType::kFloat32);
      for (const bool quantize_input : {false, true}) {
        SCOPED_TRACE(testing::Message() << format << ", " << m << " rows, " << quantize_input);
        ExpectAsBaseline(
            {m, n}, DataType::kFloat32,
            [&](const Tensor& out) {
              QuantizedLinear::Call(*input, *packed, std::nullopt, std::nullopt, format,
                                    quantize_input, out);
            },
            [&](const Tensor& out) { Linear::Call(*input, *weight, out); });
      }
    }
  }

 private:
  std::mt19937 random_;
};

Array RoomFor(const char* format, Tensor::Size n, Tensor::Size k) {
  const auto row_size =
      PackedRowSize(format, static_cast<std::int64_t>(n), static_cast<std::int64_t>(k), Device());
  return {{n, static_cast<Tensor::Size>(row_size)}, DataType::kUInt8};
}

// An emulator's caller knows which level its CPU must be found to have.
TEST_F(Levels, EndWithTheExpectedOne) {
  const char* const expected = std::getenv("EXPECTED_CPU_LEVEL");
  if (expected == nullptr) GTEST_SKIP() << "EXPECTED_CPU_LEVEL is not set";
  ForceLevel(Device(), std::nullopt);
  EXPECT_EQ(LevelName(ActiveLevel(Device())), expected);
}

TEST_F(Levels, ConvertEveryHalfFloatAndEveryTieAlike) {
  constexpr Tensor::Size kCount = 1 << 16;
  for (const DataType dtype : {DataType::kFloat16, DataType::kBFloat16}) {
    Array narrow({kCount}, dtype);
    for (std::size_t i = 0; i < kCount; ++i) narrow.data<std::uint16_t>()[i] = i;
    const auto cast = [](const Array& from) {
      return [&from](const Tensor& out) { Cast::Call(*from, out); };
    };
    ExpectAsBaseline({kCount}, DataType::kFloat32, cast(narrow), nullptr, /*steps=*/0);
    Array ties = narrow.To(DataType::kFloat32);
    for (std::size_t i = 0; i < kCount; ++i) {
      ties.data<std::uint32_t>()[i] += dtype == DataType::kFloat16 ? 1 << 12 : 1 << 15;
    }
    ExpectAsBaseline({kCount}, dtype, cast(ties), nullptr, /*steps=*/0);
  }
}

TEST_F(Levels, AgreeOnRows) {
  for (const DataType dtype : kFloatTypes) {
    const Array input = Random({5, 150}, dtype), weight = Random({150}, dtype);
    ExpectAsBaseline({5, 75}, dtype, [&](const Tensor& out) { SiluAndMul::Call(*input, out); });
    ExpectAsBaseline({5, 150}, dtype, [&](const Tensor& out) { Gelu::Call(*input, "none", out); });
    ExpectAsBaseline({5, 150}, dtype,
                     [&](const Tensor& out) { RmsNorm::Call(*input, *weight, out); });
    ExpectAsBaseline({5, 150}, dtype,
                     [&](const Tensor& out) { Softmax::Call(*input, -1, std::nullopt, out); });
  }
}

TEST_F(Levels, AgreeOnAttention) {
  for (const DataType dtype : kFloatTypes) {
    const Array key = Random({1, 2, 70, 64}, dtype), value = Random({1, 2, 70, 64}, dtype);
    for (const Tensor::Size queries : {1, 40}) {
      const Array query = Random({1, 2, queries, 64}, dtype);
      ExpectAsBaseline({1, 2, queries, 64}, dtype, [&](const Tensor& out) {
        ScaledDotProductAttention::Call(*query, *key, *value, out);
      });
    }
  }
}

TEST_F(Levels, AgreeOnFloatProducts) {
  for (const DataType dtype : kFloatTypes) {
    const Array weight = Random({37, 300}, dtype);
    for (const Tensor::Size m : {1, 5, 21}) {
      const Array input = Random({m, 300}, dtype);
      ExpectAsBaseline({m, 37}, dtype,
                       [&](const Tensor& out) { Linear::Call(*input, *weight, out); });
    }
  }
}

TEST_F(Levels, AgreeOnInt8Products) {
  const Array weight = RandomBytes({37, 1100}, DataType::kInt8);
  const Tensor columns((*weight).data(), {1100, 37}, DataType::kInt8, Device(), {1, 1100});
  const Array scale = Random({1}, DataType::kFloat32);
  for (const Tensor::Size m : {1, 5, 21, 50}) {
    const Array input = RandomBytes({m, 1100}, DataType::kInt8);
    const Call multiply = [&](const Tensor& out) {
      CutlassScaledMm::Call(*input, columns, *scale, *scale, std::nullopt, out.dtype(), out);
    };
    ExpectAsBaseline({m, 37}, DataType::kBFloat16, multiply, nullptr, /*steps=*/0);
  }
}

TEST_F(Levels, AgreeOnWeightsThatAreQuantizedHere) {
  const Array weight = Random({21, 288}, DataType::kFloat32);
  for (const char* format : {"int4_g96_f16_zp", "int8_g0_bf16", "q4_0", "q8_0", "fp8_g128"}) {
    const Array packed = RoomFor(format, 21, 288);
    QuantizeWeight::Call(*weight, format, *packed);
    ExpectPackedProducts(packed, format, 288);
  }
}

TEST_F(Levels, AgreeOnGgufWeights) {
  constexpr Tensor::Size kDepth = 512;
  const std::pair<const char*, Tensor::Size> row_bytes[] = {
      {"q4_1", 320}, {"q5_0", 352}, {"q4_k", 288}, {"q5_k", 352}, {"q6_k", 420}, {"iq4_xs", 272}};
  for (const auto& [format, bytes] : row_bytes) {
    const Array blocks = RandomBytes({21, bytes}, DataType::kUInt8, /*odd_mask=*/0xbf);
    const Array packed = RoomFor(format, 21, kDepth);
    PackWeight::Call(*blocks, std::nullopt, std::nullopt, std::nullopt, std::nullopt, "gguf",
                     format, kDepth, *packed);
    ExpectPackedProducts(packed, format, kDepth);
  }
}

}  // namespace
}  // namespace infini::ops
