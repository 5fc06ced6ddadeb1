#include <gtest/gtest.h>
#include <infini/ops.h>

#include <cstdint>
#include <vector>

#include "throws.h"

namespace infini::ops {
namespace {

using Kind = Error::Kind;

TEST(Tensor, DefaultsToContiguousFloatsOnTheCpu) {
  float data[24] = {};
  const Tensor tensor(data, {2, 3, 4});
  EXPECT_EQ(tensor.data(), data);
  EXPECT_EQ(tensor.strides(), (Tensor::Strides{12, 4, 1}));
  EXPECT_EQ(tensor.dtype(), DataType::kFloat32);
  EXPECT_EQ(tensor.device(), Device(Device::Type::kCpu));
  EXPECT_EQ(tensor.numel(), 24U);
  EXPECT_EQ(tensor.size(-1), 4U);
  EXPECT_EQ(tensor.stride(-3), 12);
  EXPECT_TRUE(tensor.IsContiguous());
  EXPECT_EQ(tensor.ToString(),
            "Tensor(shape=[2, 3, 4], strides=[12, 4, 1], dtype=float32, device=cpu)");
}

TEST(Tensor, TakesVectorsAndVariablesAsShapes) {
  const std::int64_t rows = 2;
  const Tensor from_variables(nullptr, {rows, rows}, Device(Device::Type::kNvidia, 1));
  const Tensor from_vectors(nullptr, std::vector<int>{2, 2}, DataType::kInt16, Device(),
                            std::vector<std::ptrdiff_t>{0, 1});
  EXPECT_EQ(from_variables.shape(), from_vectors.shape());
  EXPECT_EQ(from_variables.device().index(), 1);
  EXPECT_EQ(from_vectors.element_size(), 2U);
  EXPECT_TRUE(from_vectors.HasBroadcastDim());
  EXPECT_FALSE(from_vectors.IsContiguous());
  const std::vector<Tensor::Size> shape = from_vectors.shape();
  EXPECT_THAT(shape, testing::ElementsAre(2U, 2U));
}

TEST(Tensor, RefusesWhatItCannotDescribe) {
  EXPECT_THAT([] { Tensor(nullptr, std::vector<int>(17, 1)); },
              Fails(Kind::kArgument, "at most 16, got 17"));
  EXPECT_THAT(
      [] {
        Tensor(nullptr, {2, 3}, DataType::kInt8, Device(), {1});
      },
      Fails(Kind::kArgument, "shape [2, 3] and strides [1]"));
  EXPECT_THAT([] { Tensor(nullptr, {2, 3}).size(-3); }, Fails(Kind::kArgument, "no dimension -3"));
}

TEST(DataType, HasTablesOfSizesAndNames) {
  EXPECT_EQ(kDataTypeToSize.at(DataType::kComplex128), 16U);
  EXPECT_EQ(kDataTypeToDesc.at(DataType::kBFloat16), "bfloat16");
  EXPECT_EQ(kStringToDataType.at("float8_e5m2"), DataType::kFloat8E5M2);
  EXPECT_THAT([] { kStringToDataType.at("float7"); }, Fails(Kind::kArgumentType, "'float7'"));
}

}  // namespace
}  // namespace infini::ops
