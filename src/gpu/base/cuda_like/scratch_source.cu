// Scratch memory for runtimes without memory pools and graph-owned objects.

#include "gpu/base/scratch_source.h"

#include <list>
#include <mutex>

#include "gpu/base/event_pool.h"

namespace infini::ops::gpu {
namespace {

// Nothing tells when a graph dies, so these are never freed. A caller that captures without end
// avoids them by giving its handle a workspace.
struct ArenaBlock {
  Device device;
  unsigned long long capture;
  cudaStream_t stream;
  ArenaUse use;
  std::size_t bytes;
  void* data;
};

struct Memory {
  std::mutex mutex;
  std::list<ArenaBlock> arenas;
};

Memory& TheMemory() {
  static auto* const kMemory = new Memory;
  return *kMemory;
}

}  // namespace

void* AllocateInStreamOrder(const Context& context, std::size_t bytes) {
  return TakeFromEventPool(context, bytes);
}

void FreeInStreamOrder(void* data, cudaStream_t stream) noexcept {
  ReturnToEventPool(data, stream);
}

void* CaptureArena(const Context& context, ArenaUse use, std::size_t bytes) {
  const cudaStream_t stream = StreamOf(context);
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  CheckCuda(cudaStreamGetCaptureInfo(stream, &status, &capture), "querying the stream");
  if (status == cudaStreamCaptureStatusNone) return nullptr;
  if (status != cudaStreamCaptureStatusActive) {
    Fail(Error::Kind::kBackend, "the stream's capture has been invalidated");
  }
  Memory& memory = TheMemory();
  const std::lock_guard<std::mutex> lock(memory.mutex);
  for (const ArenaBlock& block : memory.arenas) {
    if (block.device == context.device && block.capture == capture && block.stream == stream &&
        block.use == use && block.bytes >= bytes) {
      return block.data;
    }
  }
  const std::size_t size = BlockSize(bytes);
  memory.arenas.push_front({context.device, capture, stream, use, size, AllocateZeroed(size)});
  return memory.arenas.front().data;
}

}  // namespace infini::ops::gpu
