// Calls us as InfiniCore does: through the short headers, and with its names.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "base/fused_add_rms_norm.h"
#include "base/kv_caching_infinilm.h"
#include "base/silu_and_mul.h"
#include "config.h"
#include "data_type.h"
#include "handle.h"
#include "owned.h"
#include "tensor.h"

namespace infini::ops {
namespace {

using testing::ElementsAre;

TEST(ShortHeaders, GemmWithoutAnAddendOverwrites) {
  const Owned a{{1, 2}, {1, 2}};
  const Owned b{{2, 1}, {3, 4}};
  Owned y{{1, 1}, {100}};
  Gemm::Call(Handle{}, Config{}, a, b, std::optional<rt::TensorView>(), 1.0F, 1.0F, 0, 0, y);
  EXPECT_THAT(y.values, ElementsAre(11));
  Gemm::Call(a, b, std::optional<rt::TensorView>(y), 1.0F, 1.0F, 0, 0, y);
  EXPECT_THAT(y.values, ElementsAre(22));
}

TEST(ShortHeaders, ShapesHaveConstantIterators) {
  Tensor::Shape shape{2, 3};
  EXPECT_THAT(std::vector<Tensor::Size>(shape.cbegin(), shape.cend()), ElementsAre(2, 3));
}

TEST(ShortHeaders, MakeReturnValueAllocatesAndDoesNotRun) {
  const Owned out = SiluAndMul::MakeReturnValue(Owned{{1, 4}, {1, 2, 3, 4}});
  EXPECT_THAT(out.sizes, ElementsAre(1, 2));
  EXPECT_THAT(out.values, ElementsAre(Owned::kUnwritten, Owned::kUnwritten));
}

}  // namespace
}  // namespace infini::ops
