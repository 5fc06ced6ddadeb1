// Generated operators from a program with no Python, and no torch header or library of its own.

#include <gtest/gtest.h>
#include <infini/ops.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "throws.h"

namespace infini::ops {
namespace {

using testing::ElementsAre;
using testing::FloatEq;

TEST(AtenTest, CallsAGeneratedOperator) {
  const std::vector<float> x = {-1, 2, -3};
  std::vector<float> y(3);
  Abs::Call(Tensor(x.data(), {3}), Tensor(y.data(), {3}));
  EXPECT_THAT(y, ElementsAre(1, 2, 3));
  EXPECT_THAT(Abs::active_implementation_indices(Device::Type::kCpu), ElementsAre(8));
}

TEST(AtenTest, PrefixesAreNamespaces) {
  const std::vector<float> matrix = {1, 2, 3, 4};
  float determinant = 0;
  std::vector<float> factors(4);
  std::vector<std::int32_t> pivots(2);
  const Tensor input(matrix.data(), {2, 2});
  const Tensor out(&determinant, Tensor::Shape());
  linalg::Det::Call(input, out);
  EXPECT_THAT(determinant, FloatEq(-2));
  internal::linalg::Det::Call(input, out, Tensor(factors.data(), {2, 2}),
                              Tensor(pivots.data(), {2}, DataType::kInt32));
  EXPECT_THAT(pivots, ElementsAre(2, 2));
}

TEST(AtenTest, TakesListsAndOptionals) {
  const std::vector<float> x = {1, 2, 3, 4};
  std::vector<float> y(2);
  Config config;
  config.set_implementation_index(8);
  Sum::Call(Handle(), config, Tensor(x.data(), {2, 2}), std::vector<std::int64_t>{0}, false,
            std::optional<DataType>(), Tensor(y.data(), {2}));
  EXPECT_THAT(y, ElementsAre(4, 6));
}

TEST(AtenTest, AWrongOutIsAnError) {
  const std::vector<float> x = {-1, 2};
  std::vector<float> y(3, 9);
  EXPECT_THAT([&] { Abs::Call(Tensor(x.data(), {2}), Tensor(y.data(), {3})); },
              Fails(Error::Kind::kArgument, "abs: out must have shape [2], got [3]"));
  EXPECT_THAT(y, ElementsAre(9, 9, 9));
}

}  // namespace
}  // namespace infini::ops
