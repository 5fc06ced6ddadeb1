#include "gpu/base/event_pool.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "core/platform.h"
#include "gpu/base/scratch_source.h"

namespace infini::ops::gpu {
namespace {

// How much idle memory is kept when more has to be allocated.
constexpr std::size_t kKeepsBytes = std::size_t{256} << 20;

struct PooledBlock {
  Device device;
  std::size_t bytes;
  void* data;
  cudaEvent_t last_use;  // The next user's stream waits for it.
  bool is_idle;
};

struct Memory {
  std::mutex mutex;
  std::list<PooledBlock> pool;
};

Memory& TheMemory() {
  static auto* const kMemory = new Memory;
  return *kMemory;
}

// `cudaFree` waits for the device, and so for a block's last user.
void Trim(std::list<PooledBlock>& pool, std::size_t kept_bytes) {
  std::size_t idle_bytes = 0;
  pool.remove_if([&](const PooledBlock& block) {
    if (!block.is_idle || (idle_bytes += block.bytes) <= kept_bytes) return false;
    const RelaxedCapture relaxed;
    const DeviceGuard guard(block.device);
    GpuRuntime::Free(block.data);
    static_cast<void>(cudaEventDestroy(block.last_use));
    return true;
  });
}

void ReleaseIdleMemory() {
  const std::lock_guard<std::mutex> lock(TheMemory().mutex);
  Trim(TheMemory().pool, 0);
}

[[maybe_unused]] const bool kRegistered = RegisterCache(ReleaseIdleMemory);

}  // namespace

void* TakeFromEventPool(const Context& context, std::size_t bytes) {
  const std::size_t size = BlockSize(bytes);
  Memory& memory = TheMemory();
  const std::lock_guard<std::mutex> lock(memory.mutex);
  for (PooledBlock& block : memory.pool) {
    if (!block.is_idle || block.device != context.device || block.bytes != size) continue;
    CheckCuda(cudaStreamWaitEvent(StreamOf(context), block.last_use, 0), "waiting for scratch");
    block.is_idle = false;
    return block.data;
  }
  Trim(memory.pool, kKeepsBytes);
  const RelaxedCapture relaxed;  // Another thread's capture must not forbid this.
  PooledBlock block{context.device, size, GpuRuntime::Allocate(size), nullptr, false};
  const cudaError_t status = cudaEventCreateWithFlags(&block.last_use, cudaEventDisableTiming);
  if (status != cudaSuccess) GpuRuntime::Free(block.data);
  CheckCuda(status, "creating an event");
  return memory.pool.emplace_front(block).data;
}

bool ReturnToEventPool(void* data, cudaStream_t stream) noexcept {
  Memory& memory = TheMemory();
  const std::lock_guard<std::mutex> lock(memory.mutex);
  const auto block = std::find_if(memory.pool.begin(), memory.pool.end(),
                                  [&](const PooledBlock& each) { return each.data == data; });
  if (block == memory.pool.end()) return false;
  // Without the event, nobody may have the block again.
  block->is_idle = cudaEventRecord(block->last_use, stream) == cudaSuccess;
  return true;
}

}  // namespace infini::ops::gpu
