#include "core/float_formats.h"

#include <gtest/gtest.h>

#include <cmath>

namespace infini::ops {
namespace {

// Every finite code survives a round trip, and halfway between two neighbours lies the even one.
template <typename T>
void CheckRounding(unsigned largest_code, float largest, float smallest) {
  using Bits = decltype(T::bits);
  EXPECT_EQ(ToFloat(T{static_cast<Bits>(largest_code)}), largest);
  EXPECT_EQ(ToFloat(T{1}), smallest);
  EXPECT_TRUE(std::isnan(ToFloat(FromFloat<T>(NAN))));
  EXPECT_FALSE(std::isfinite(ToFloat(FromFloat<T>(2 * largest))));
  for (unsigned code = 0; code < largest_code; ++code) {
    const float low = ToFloat(T{static_cast<Bits>(code)});
    const float high = ToFloat(T{static_cast<Bits>(code + 1)});
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(ToFloat(FromFloat<T>(-low)), -low);
    ASSERT_EQ(FromFloat<T>(std::nextafter(middle, low)).bits, code);
    ASSERT_EQ(FromFloat<T>(middle).bits, code + code % 2);
    ASSERT_EQ(FromFloat<T>(std::nextafter(middle, high)).bits, code + 1);
  }
}

TEST(FloatFormats, RoundToNearestEven) {
  CheckRounding<Half>(0x7bff, 65504, 0x1p-24F);
  CheckRounding<BFloat16>(0x7f7f, 0x1.fep127F, 0x1p-133F);
  CheckRounding<Float8E4M3>(0x7e, 448, 0x1p-9F);
  CheckRounding<Float8E5M2>(0x7b, 57344, 0x1p-16F);
}

}  // namespace
}  // namespace infini::ops
