// The backend's one call site, built for the fake device of fake_c10.h.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <gtest/gtest.h>

#include <tuple>

#include "throws.h"
#include "torch/call.h"

namespace infini::ops::torch_backend {
namespace {

using Fake = c10::impl::FakeGuardImpl<c10::DeviceType::PrivateUse1>;
using State = std::tuple<int, c10::StreamId, c10::StreamId>;

// The current device, and the current streams of devices 0 and 1.
State Current() {
  return {Fake::getDeviceIndex(), Fake::getCurrentStreamIdFor(0), Fake::getCurrentStreamIdFor(1)};
}

Context OnSecondDevice(c10::StreamId* stream) {
  Context context{"test", Device(Device::Type::kCambricon, 1), Level::kBaseline, {}, {}, false};
  context.handle.set_stream(stream);
  return context;
}

class StreamGuardTest : public testing::Test {
 protected:
  static constexpr State kBefore = {0, 10, 11};

  static void SetUpTestSuite() {
    static const Fake kGuard;
    const c10::impl::DeviceGuardImplRegistrar registrar(Fake::static_type, &kGuard);
    at::RegisterPrivateUse1HooksInterface(new at::PrivateUse1HooksInterface);
  }

  void SetUp() override {
    Fake::setDeviceIndex(0);
    for (const c10::DeviceIndex index : {0, 1}) {
      Fake().exchangeStream(
          c10::Stream(c10::Stream::UNSAFE, {Fake::static_type, index}, 10 + index));
    }
  }

  c10::StreamId given_ = 77;
};

TEST_F(StreamGuardTest, TheHandlesStreamIsCurrentDuringTheCall) {
  State during;
  CallTorch(OnSecondDevice(&given_), [&] { during = Current(); });
  EXPECT_EQ(during, State(1, 10, 77));
  EXPECT_EQ(Current(), kBefore);
}

TEST_F(StreamGuardTest, ANullStreamLeavesTheCurrentOne) {
  State during;
  CallTorch(OnSecondDevice(nullptr), [&] { during = Current(); });
  EXPECT_EQ(during, State(1, 10, 11));
  EXPECT_EQ(Current(), kBefore);
}

TEST_F(StreamGuardTest, AnExceptionRestoresBothAndArrivesAsOurs) {
  const auto call = [&] {
    CallTorch(OnSecondDevice(&given_), [] { TORCH_CHECK_INDEX(false, "index 9"); });
  };
  EXPECT_THAT(call, Fails(Error::Kind::kBadIndex, "index 9"));
  EXPECT_EQ(Current(), kBefore);
}

}  // namespace
}  // namespace infini::ops::torch_backend
