#include <gtest/gtest.h>
#include <infini/ops.h>

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "owned.h"
#include "throws.h"

namespace infini::ops {
namespace {

using Kind = Error::Kind;
using testing::ElementsAre;
using testing::FloatNear;

TEST(Operator, RunsWithAndWithoutHandleAndConfig) {
  const Owned a{{2}, {1, 2}};
  Owned sum{{2}, {0, 0}};
  Handle handle;
  Config config;
  config.set_implementation_index(0);
  Add::Call(a, sum, sum);
  Add::Call(handle, a, sum, sum);
  Add::Call(handle, config, Tensor(sum), Tensor(a), 10.0, Tensor(sum));
  EXPECT_THAT(sum.values, ElementsAre(12, 24));
}

TEST(Operator, MakeChecksAndDoesNotRun) {
  const Owned input{{2}, {3, 4}};
  const Owned weight{{2}, {1, 1}};
  Owned out{{2}, {0, 0}};
  const auto op = RmsNorm::Make(input, weight, out);
  EXPECT_THAT(out.values, ElementsAre(0, 0));
  (*op)(Handle{}, input, weight, 0.0F, out);
  EXPECT_THAT(out.values, ElementsAre(FloatNear(0.848528F, 1e-6F), FloatNear(1.131371F, 1e-6F)));
  EXPECT_THAT(
      [&] {
        RmsNorm::Make(input, Owned{{1}, {1}}, out);
      },
      Fails(Kind::kArgument, "rms_norm: weight must have shape [2]"));
}

TEST(Operator, TakesOptionalsAndLists) {
  const Owned input{{1, 2}, {1, 2}};
  const Owned weight{{1, 2}, {3, 4}};
  Owned first{{1, 1}, {0}};
  Owned second = first;
  Linear::Call(input, weight, std::nullopt, first);
  Linear::Call(input, weight, std::optional<Owned>({{1}, {100}}), second);
  Owned both{{1, 2}, {0, 0}};
  Cat::Call(std::vector<Tensor>{first, second}, 1, both);
  EXPECT_THAT(both.values, ElementsAre(11, 111));
}

TEST(Operator, ReturnsTheResultWhenGivenNoOutput) {
  const Owned a{{2, 2}, {1, 2, 3, 4}};
  EXPECT_THAT(Add::Call(a, Owned{{2}, {10, 20}}).values, ElementsAre(11, 22, 13, 24));
  EXPECT_THAT(Gemm::Call(Handle{}, Config{}, a, a).values, ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(SiluAndMul::Call(a).sizes, ElementsAre(2U, 1U));
  const int row = 1;
  const Tensor ids(&row, {1}, DataType::kInt32);
  EXPECT_THAT(Embedding::Call(a, ids).values, ElementsAre(3, 4));
  EXPECT_THAT(Embedding::Call(a, ids, 0, false, false).sizes, ElementsAre(1U, 2U));
  const Owned queries{{1, 2}, {0, 0}};
  EXPECT_THAT(ScaledDotProductAttention::Call(queries, a, a).values, ElementsAre(2, 3));
  const Owned first_value =
      ScaledDotProductAttention::Call(queries, a, a, std::nullopt, 0.0, true, 1.0, false);
  EXPECT_THAT(first_value.values, ElementsAre(1, 2));
}

TEST(Operator, RefusesBadCallsBeforeWriting) {
  Owned a{{2}, {1, 2}};
  EXPECT_THAT([&] { Add::Call(a, a, std::as_const(a)); },
              Fails(Kind::kArgument, "out must be writable"));
  EXPECT_THAT([&] { RmsNorm::Call(a, a, "small", a); },
              Fails(Kind::kArgumentType, "eps must be float"));
  EXPECT_THAT([&] { Add::Call(a, Tensor(nullptr, {2}), a); },
              Fails(Kind::kArgument, "null pointer"));
  EXPECT_THAT([&] { Add::Call(a, Tensor(a.data(), {2}, Device(Device::Type::kAscend)), a); },
              Fails(Kind::kArgument, "other must be on cpu with the other tensors, got ascend:0"));
  EXPECT_THAT(
      [&] {
        Add::Call(Tensor(a.data(), {1ULL << 40, 1ULL << 40}), a, a);
      },
      Fails(Kind::kArgument, "input is too large"));
  Config config;
  config.set_implementation_index(5);
  EXPECT_THAT([&] { Add::Call(Handle{}, config, a, a, a); }, Fails(Kind::kUnsupported, "slot 5"));
  EXPECT_THAT(a.values, ElementsAre(1, 2));
}

TEST(Operator, ListsItsSlots) {
  EXPECT_THAT(RmsNorm::active_implementation_indices(Device::Type::kCpu), ElementsAre(0U));
  EXPECT_THAT(RmsNorm::active_implementation_indices(Device::Type::kHygon), testing::IsEmpty());
}

TEST(Concurrency, ThreadsGetTheResultsOfOne) {
  const Owned weight{{8, 64}, std::vector<float>(512, 0.5F)};
  std::vector<Owned> results(8, Owned::Empty({8}, {}, {}));
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (Owned& result : results) {
    threads.emplace_back([&] {
      for (int round = 0; round < 200; ++round) {
        Owned x{{64}, std::vector<float>(64, 3)};
        FusedAddRmsNorm::Call(x, Owned(x), std::nullopt, 0.0);
        Linear::Call(x, weight, std::nullopt, result);
        Linear::clear_cache();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Owned& result : results)
    EXPECT_THAT(result.values, testing::Each(FloatNear(32, 1e-4F)));
}

}  // namespace
}  // namespace infini::ops
