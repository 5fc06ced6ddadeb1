#include "torch/call.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>
#include <new>

#include "core/check.h"
#include "core/fork.h"
#include "torch/cpu/c10.h"
#include "torch/on_stream.h"

#ifdef INFINI_OPS_C10_HEADER
#include INFINI_OPS_C10_HEADER
#endif

namespace infini::ops::torch_backend {
namespace {

constexpr Device::Type kPlatforms[] = {
    Device::Type::kCpu,
#ifdef INFINI_OPS_C10_PLATFORM
    Device::Type::INFINI_OPS_C10_PLATFORM,
#endif
};

// The CPU again where there is none.
constexpr Device::Type kAccelerator = kPlatforms[std::size(kPlatforms) - 1];

template <typename Bridge>
c10::Storage StorageOn(void* data, std::int64_t count, c10::ScalarType dtype, c10::Device device) {
  if constexpr (requires { &Bridge::BorrowStorage; }) {
    if (!device.is_cpu()) return Bridge::BorrowStorage(data, count, dtype, device);
  }
  const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(data, device)};
}

// ATen would wait for ever for the threads of a forked child's parent.
class OneThreadAfterFork {
 public:
  OneThreadAfterFork() : threads_(InForkedChild() ? at::get_num_threads() : 1) {
    if (threads_ > 1) at::set_num_threads(1);
  }
  ~OneThreadAfterFork() {
    if (threads_ > 1) at::set_num_threads(threads_);
  }
  OneThreadAfterFork(const OneThreadAfterFork&) = delete;
  OneThreadAfterFork& operator=(const OneThreadAfterFork&) = delete;

 private:
  int threads_;
};

Error::Kind KindOf(const c10::Error& error) {
  if (dynamic_cast<const c10::IndexError*>(&error)) return Error::Kind::kBadIndex;
  if (dynamic_cast<const c10::TypeError*>(&error)) return Error::Kind::kArgumentType;
  if (dynamic_cast<const c10::NotImplementedError*>(&error)) return Error::Kind::kUnsupported;
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error)) return Error::Kind::kOutOfMemory;
  if (error.msg().starts_with("CUDA error")) return Error::Kind::kBackend;
  return Error::Kind::kArgument;  // What nearly every plain `TORCH_CHECK` is about.
}

}  // namespace

Span<Device::Type> Platforms() { return kPlatforms; }

c10::Device ToAten(Device device) {
  if (device.type() == Device::Type::kCpu) return {C10<Device::Type::kCpu>::kDeviceType};
  return {C10<kAccelerator>::kDeviceType, static_cast<c10::DeviceIndex>(device.index())};
}

c10::Storage BorrowStorage(void* data, std::int64_t count, c10::ScalarType dtype,
                           c10::Device device) {
  return StorageOn<C10<kAccelerator>>(data, count, dtype, device);
}

void CallTorch(const Context& context, c10::function_ref<void()> body) {
  void* const stream = context.handle.stream();
  try {
    const c10::InferenceMode no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (context.device.type() == Device::Type::kCpu) {
      const OneThreadAfterFork one_thread;
      OnStream<Device::Type::kCpu>(0, stream, body);
    } else {
      // Torch may not have met the device yet: the tensors need not be its own.
      at::globalContext().lazyInitDevice(C10<kAccelerator>::kDeviceType);
      OnStream<kAccelerator>(context.device.index(), stream, body);
    }
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    Fail(KindOf(error), error.msg());
  } catch (const std::bad_alloc&) {
    Fail(Error::Kind::kOutOfMemory, "PyTorch ran out of host memory");
  } catch (const std::exception& error) {  // As from a provider that is written in Python.
    Fail(Error::Kind::kBackend, error.what());
  }
}

}  // namespace infini::ops::torch_backend
