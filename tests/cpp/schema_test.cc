#include "core/schema.h"

#include <gtest/gtest.h>

#include "throws.h"

namespace infini::ops {
namespace {

TEST(Schema, ReadsTypesDefaultsAndAliases) {
  const Schema schema(
      "f.g(Tensor(a|b) x, Tensor?[] rest, int[2]? size=[1, -1], str mode='a, b', float eps=1e-6, "
      "Tensor(b!) out) -> ()");
  EXPECT_EQ(schema.name, "f");
  EXPECT_EQ(schema.overload_name, "g");
  ASSERT_EQ(schema.parameters.size(), 6U);
  EXPECT_EQ(schema.output_count, 1U);
  EXPECT_EQ(schema.parameters[0].alias_sets, 3U);
  EXPECT_TRUE(schema.parameters[1].has_optional_elements);
  EXPECT_FALSE(schema.parameters[1].is_optional);
  EXPECT_EQ(schema.parameters[2].type_text, "int[2]?");
  EXPECT_EQ(schema.parameters[2].default_value.scalars()[1].integer, -1);
  EXPECT_EQ(schema.parameters[3].default_value.text(), "a, b");
  EXPECT_EQ(schema.parameters[4].default_value.scalar().real, 1e-6);
  EXPECT_EQ(schema.Find("out"), 5);
}

TEST(Schema, RefusesMalformedText) {
  for (const char* text : {"", "f", "f(", "f(Tensor)", "f(Thing x)", "f(int x=", "f(int x=1.5)",
                           "f(str x='a)", "f(Tensor(1) x)", "f(int[ x)", "f(int[] x=[1 2])"}) {
    EXPECT_THAT([&] { Schema{text}; }, Fails(Error::Kind::kArgument, "of the schema")) << text;
  }
}

}  // namespace
}  // namespace infini::ops
