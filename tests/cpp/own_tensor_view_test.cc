// Compiles only if our alias steps aside for InfiniRT's class, here a stand-in.

#include <gtest/gtest.h>
#include <infini/ops.h>
#include <infini/rt.h>

#include <type_traits>

TEST(TensorView, IsInfiniRtsOwnWhereThatIsInstalled) {
  EXPECT_FALSE((std::is_same_v<infini::rt::TensorView, infini::ops::Tensor>));
}
