#include "core/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <set>
#include <vector>

namespace infini::ops {
namespace {

char memory[4096];

Tensor RandomView(std::mt19937& random) {
  const DataType dtype = random() % 2 == 0 ? DataType::kInt8 : DataType::kInt32;
  Tensor::Shape shape;
  Tensor::Strides strides;
  for (std::size_t rank = random() % 4; rank > 0; --rank) {
    shape.push_back(random() % 5);
    strides.push_back(static_cast<int>(random() % 25) - 8);
  }
  return {memory + 2000 + random() % 40, shape, dtype, Device(), strides};
}

std::vector<const char*> BytesOf(const Tensor& tensor) {
  const auto size = static_cast<std::ptrdiff_t>(tensor.element_size());
  std::vector<const char*> bytes;
  for (std::size_t element = 0; element < tensor.numel(); ++element) {
    const char* address = static_cast<const char*>(tensor.data());
    for (std::size_t dim = 0, rest = element; dim < tensor.ndim(); rest /= tensor.shape()[dim++]) {
      address += static_cast<int>(rest % tensor.shape()[dim]) * tensor.strides()[dim] * size;
    }
    for (int i = 0; i < size; ++i) bytes.push_back(address + i);
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    const Tensor a = RandomView(random);
    const Tensor b = RandomView(random);
    const std::vector<const char*> of_a = BytesOf(a);
    const std::vector<const char*> of_b = BytesOf(b);
    const std::set<const char*> distinct(of_a.begin(), of_a.end());
    const bool shared = std::any_of(of_b.begin(), of_b.end(),
                                    [&](const char* byte) { return distinct.contains(byte); });
    ASSERT_EQ(Overlap(a, b), shared) << a.ToString() << b.ToString();
    ASSERT_EQ(OverlapsItself(a), distinct.size() < of_a.size()) << a.ToString();
  }
}

TEST(Overlap, ShowsInFoldedExtents) {
  std::mt19937 random(2);
  const auto origin = reinterpret_cast<std::intptr_t>(memory);
  int compared = 0;
  for (int round = 0; round < 200000; ++round) {
    const Tensor a = RandomView(random);
    const Tensor b = RandomView(random);
    const auto period = static_cast<std::int64_t>(1 + random() % 64);
    if (!Overlap(a, b)) continue;
    const std::optional<Extent> of_a = FoldedExtentOf(a, origin, period);
    const std::optional<Extent> of_b = FoldedExtentOf(b, origin, period);
    if (!of_a || !of_b) continue;
    ASSERT_TRUE(of_a->Intersects(*of_b)) << a.ToString() << b.ToString() << period;
    ++compared;
  }
  EXPECT_GT(compared, 500);
}

TEST(Overlap, FoldsAColumnToOneElement) {
  const Tensor column(memory + 12, {50}, DataType::kInt32, Device(), {20});
  const Extent folded =
      FoldedExtentOf(column, reinterpret_cast<std::intptr_t>(memory), 80).value_or(Extent{});
  EXPECT_EQ(folded.begin, 12);
  EXPECT_EQ(folded.end, 16);
}

TEST(Overlap, TellsLargeInterleavedSlicesApart) {
  const auto slice = [](int first, Tensor::Size heads) {
    return Tensor(memory + first, {1 << 20, 512, heads, 64}, DataType::kInt8, Device(),
                  {1 << 22, 3072, 64, 1});
  };
  EXPECT_FALSE(Overlap(slice(0, 32), slice(2048, 8)));
  EXPECT_TRUE(Overlap(slice(0, 32), slice(2047, 8)));
  EXPECT_FALSE(OverlapsItself(slice(0, 48)));
  EXPECT_TRUE(OverlapsItself(slice(0, 49)));
}

}  // namespace
}  // namespace infini::ops
