// A kernel never runs on a dtype, an activation or an option that it did not declare.

#include "core/features.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "core/kernel.h"
#include "core/platform.h"
#include "primitives/elementwise/elementwise.h"
#include "throws.h"

namespace infini::ops {
namespace {

using testing::Each;
using testing::ElementsAre;

Context OnCpu() { return {"test", Device(), ActiveLevel(Device()), Handle(), kNativeSlot, false}; }

auto HasNoKernel() {
  return Fails(Error::Kind::kUnsupported, "no implementation in slot 0 for these arguments");
}

struct Brew {
  static constexpr std::string_view kName = "brew";

  enum class Feature { kMilk, kSugar };

  struct Args {
    DataType dtype;
    bool has_milk;
    bool has_sugar;
    std::vector<std::string>* entered;
  };
};

Features FeaturesOf(const Brew::Args& args) {
  return Features(args.dtype)
      .AddIf(args.has_milk, Brew::Feature::kMilk)
      .AddIf(args.has_sugar, Brew::Feature::kSugar);
}

// Neither kernel refuses anything itself.
bool Fast(const Context& /*context*/, const Brew::Args& args) {
  args.entered->emplace_back("fast");
  return true;
}

bool General(const Context& /*context*/, const Brew::Args& args) {
  args.entered->emplace_back("general");
  return true;
}

[[maybe_unused]] const bool kRegistered[] = {
    RegisterKernel(MakeKernel<Brew, General>("General", Device::Type::kCpu, Level::kBaseline,
                                             Features(kFloats, Brew::Feature::kMilk))),
    RegisterKernel(MakeKernel<Brew, Fast>("Fast", Device::Type::kCpu, Level::kBaseline, kHalfFloats,
                                          /*priority=*/1)),
};

TEST(Features, ACallGoesToTheFirstKernelThatDeclaredAllItUses) {
  std::vector<std::string> entered;
  ops::Run<Brew>(OnCpu(), {DataType::kFloat16, false, false, &entered});
  ops::Run<Brew>(OnCpu(), {DataType::kFloat16, true, false, &entered});
  ops::Run<Brew>(OnCpu(), {DataType::kFloat32, false, false, &entered});
  EXPECT_THAT(entered, ElementsAre("fast", "general", "general"));
}

TEST(Features, AnOptionOrDataTypeThatNobodyDeclaredReachesNoKernel) {
  std::vector<std::string> entered;
  const Brew::Args with_sugar{DataType::kFloat16, true, true, &entered};
  const Brew::Args of_doubles{DataType::kFloat64, false, false, &entered};
  EXPECT_THAT([&] { ops::Run<Brew>(OnCpu(), with_sugar); }, HasNoKernel());
  EXPECT_THAT([&] { ops::Run<Brew>(OnCpu(), of_doubles); }, HasNoKernel());
  EXPECT_THAT(entered, ElementsAre());
}

class MapElementsTable : public testing::Test {
 protected:
  void Activate(Activation activation, DataType dtype) {
    const Tensor input(input_.data(), {2}, dtype), out(out_.data(), {2}, dtype);
    ops::Run<MapElements>(OnCpu(), MapElements::Activated(activation, input, out));
  }

  void Gated(Activation activation) {
    const Tensor input(input_.data(), {2}), out(out_.data(), {2});
    ops::Run<MapElements>(OnCpu(), MapElements::Gated({activation}, input, input, out));
  }

  std::vector<float> input_{-2, 3};
  std::vector<float> out_{7, 7};
};

TEST_F(MapElementsTable, TakesWhatItsKernelsDeclared) {
  Activate(Activation::kRelu, DataType::kFloat32);
  EXPECT_THAT(out_, ElementsAre(0, 3));
  Gated(Activation::kRelu);
  EXPECT_THAT(out_, ElementsAre(0, 9));
}

TEST_F(MapElementsTable, RefusesAMadeUpActivation) {
  constexpr auto kMadeUp = static_cast<Activation>(63);
  EXPECT_THAT([&] { Activate(kMadeUp, DataType::kFloat32); }, HasNoKernel());
  EXPECT_THAT([&] { Gated(kMadeUp); }, HasNoKernel());
  EXPECT_THAT(out_, Each(7));
}

TEST_F(MapElementsTable, RefusesADataTypeThatNoKernelDeclaredWithThatActivation) {
  EXPECT_THAT([&] { Activate(Activation::kSilu, DataType::kFloat8E4M3); }, HasNoKernel());
  EXPECT_THAT([&] { Activate(Activation::kSilu, DataType::kInt32); }, HasNoKernel());
  EXPECT_THAT([&] { Activate(Activation::kRelu, DataType::kUInt32); }, HasNoKernel());
  EXPECT_THAT(out_, Each(7));
}

}  // namespace
}  // namespace infini::ops
