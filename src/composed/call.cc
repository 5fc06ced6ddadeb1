#include "composed/call.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <list>
#include <mutex>

#include "core/check.h"
#include "core/platform.h"

namespace infini::ops::composed {
namespace {

constexpr std::size_t kAlignment = 512;
// How much idle memory is kept when more has to be allocated.
constexpr std::size_t kKeptBytes = std::size_t{1} << 30;

struct IdleBlocks {
  // Frees all but the most recently used `kept_bytes`.
  void Trim(std::size_t kept_bytes) {
    std::size_t total = 0;
    blocks.remove_if([&](const Call::Block& block) {
      total += block.bytes;
      if (total <= kept_bytes) return false;
      const DeviceGuard guard(block.device);
      VendorRuntime::SynchronizeDevice();  // Its stream may no longer exist.
      VendorRuntime::Free(block.data);
      return true;
    });
  }

  std::mutex mutex;
  std::list<Call::Block> blocks;
};

// Never destroyed: the runtime may be gone by then.
IdleBlocks& Idle() {
  static auto* const kIdle = new IdleBlocks;
  return *kIdle;
}

[[maybe_unused]] const bool kCacheRegistered = RegisterCache([] {
  const std::lock_guard<std::mutex> lock(Idle().mutex);
  Idle().Trim(0);
});

}  // namespace

Call::~Call() {
  const std::lock_guard<std::mutex> lock(Idle().mutex);
  Idle().blocks.insert(Idle().blocks.begin(), blocks_.begin(), blocks_.end());
}

void* Call::Allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const Handle& handle = context_.handle;
  if (handle.workspace() != nullptr) {
    const auto base = reinterpret_cast<std::uintptr_t>(handle.workspace());
    const std::size_t start =
        (base + workspace_used_ + kAlignment - 1) / kAlignment * kAlignment - base;
    workspace_used_ = start + bytes;
    // The library names its needs one step at a time, so the total is not known yet.
    Require(workspace_used_ <= handle.workspace_size_in_bytes(),
            "the workspace must have at least ", workspace_used_, " bytes, got ",
            handle.workspace_size_in_bytes());
    return static_cast<char*>(handle.workspace()) + start;
  }

  Block block{device(), handle.stream(), std::bit_ceil(std::max(bytes, kAlignment)), nullptr};
  const std::lock_guard<std::mutex> lock(Idle().mutex);
  const auto found = std::ranges::find_if(Idle().blocks, [&](const Block& idle) {
    return idle.device == block.device && idle.stream == block.stream && idle.bytes == block.bytes;
  });
  if (found != Idle().blocks.end()) {
    block.data = found->data;
    Idle().blocks.erase(found);
  } else {
    Idle().Trim(kKeptBytes);
    block.data = VendorRuntime::Allocate(block.bytes);
  }
  return blocks_.emplace_back(block).data;
}

Tensor Call::Empty(const Tensor::Shape& shape, DataType dtype) {
  const Tensor like(nullptr, shape, dtype);
  return {Allocate(like.numel() * like.element_size()), shape, dtype, device()};
}

}  // namespace infini::ops::composed
