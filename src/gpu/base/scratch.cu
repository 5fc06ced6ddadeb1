#include "gpu/base/scratch.h"

#include <algorithm>
#include <cstdint>

#include "core/strided.h"
#include "gpu/base/scratch_source.h"

namespace infini::ops::gpu {
namespace {

constexpr std::size_t kAlignment = 256;

// Scratch objects nest, so each starts where this thread's live ones end.
thread_local std::size_t bytes_in_use = 0;

std::size_t FirstFreeByte(const Handle& handle) {
  const auto address = reinterpret_cast<std::uintptr_t>(handle.workspace());
  return RoundUp<std::size_t>(address, kAlignment) - address + bytes_in_use;
}

void* FromWorkspace(const Handle& handle, std::size_t bytes) {
  const std::size_t offset = FirstFreeByte(handle);
  Require(offset + bytes <= handle.workspace_size_in_bytes(), "workspace must have at least ",
          offset + bytes, " bytes, got ", handle.workspace_size_in_bytes());
  return static_cast<char*>(handle.workspace()) + offset;
}

}  // namespace

Scratch::Scratch(const Context& context, std::size_t bytes)
    : stream_(StreamOf(context)), bytes_(RoundUp(bytes, kAlignment)) {
  if (bytes == 0) return;
  if (context.handle.workspace() != nullptr) {
    data_ = FromWorkspace(context.handle, bytes);
  } else if (void* arena = CaptureArena(context, ArenaUse::kScratch, bytes_in_use + bytes_)) {
    data_ = static_cast<char*>(arena) + bytes_in_use;
  } else {
    data_ = AllocateInStreamOrder(context, bytes_);
    is_pooled_ = true;
  }
  bytes_in_use += bytes_;
}

Scratch::~Scratch() {
  bytes_in_use -= bytes_;
  if (is_pooled_) FreeInStreamOrder(data_, stream_);
}

std::size_t AvailableScratch(const Context& context) {
  if (context.handle.workspace() == nullptr) return SIZE_MAX;
  const std::size_t size = context.handle.workspace_size_in_bytes();
  return size - std::min(FirstFreeByte(context.handle), size);
}

ZeroedCounters::ZeroedCounters(const Context& context, std::size_t bytes)
    : stream_(StreamOf(context)) {
  if (bytes == 0) return;
  data_ = CaptureArena(context, ArenaUse::kCounters, bytes);
  if (data_ != nullptr) return;
  data_ = AllocateInStreamOrder(context, bytes);
  is_pooled_ = true;
  const cudaError_t status = cudaMemsetAsync(data_, 0, bytes, stream_);
  if (status != cudaSuccess) FreeInStreamOrder(data_, stream_);
  CheckCuda(status, "clearing counters");
}

ZeroedCounters::~ZeroedCounters() {
  if (is_pooled_) FreeInStreamOrder(data_, stream_);
}

}  // namespace infini::ops::gpu
