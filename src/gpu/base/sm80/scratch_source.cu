#include "gpu/base/scratch_source.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <mutex>
#include <string_view>

#include "core/platform.h"
#include "gpu/base/event_pool.h"
#include "gpu/base/per_device.h"

namespace infini::ops::gpu {
namespace {

// How much idle memory a pool keeps, so that steady calls never reach the driver's allocator.
constexpr std::uint64_t kPoolKeepsBytes = std::uint64_t{256} << 20;

// In place of the id of a capture, for an arena that graphs share.
constexpr unsigned long long kEveryCapture = ~0ULL;

// Memory that a captured graph owns.
struct ArenaBlock {
  ArenaBlock(Device device, ArenaUse use, std::size_t bytes, void* data)
      : device(device), use(use), bytes(bytes), data(data) {}

  Device device;
  ArenaUse use;
  std::size_t bytes;
  void* data;
  unsigned long long capture = 0;
  cudaStream_t stream = nullptr;
  // Set by the graph's destructor, which may not call CUDA and so cannot free `data` itself.
  std::atomic<bool> is_orphan{true};
};

struct Memory {
  PerDevice<cudaMemPool_t> pools;
  std::mutex mutex;
  std::list<ArenaBlock> blocks;
};

std::atomic<bool> has_memory{false};

Memory& TheMemory() {
  static auto* const kMemory = (has_memory = true, new Memory);
  return *kMemory;
}

cudaMemPool_t MakePool(int device_index) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device_index;
  cudaMemPool_t pool = nullptr;
  CheckCuda(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  std::uint64_t threshold = kPoolKeepsBytes;
  CheckCuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold),
            "configuring a memory pool");
  return pool;
}

void GiveToGraph(ArenaBlock& block, cudaGraph_t graph) {
  const auto orphan = [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; };
  cudaUserObject_t owner = nullptr;
  CheckCuda(
      cudaUserObjectCreate(&owner, &block.is_orphan, orphan, 1, cudaUserObjectNoDestructorSync),
      "creating a graph's arena");
  block.is_orphan = false;
  const cudaError_t status = cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove);
  if (status != cudaSuccess) static_cast<void>(cudaUserObjectRelease(owner));
  CheckCuda(status, "giving a graph its arena");
}

// The caller's promise that no two of its graphs run at once. Those that were captured on one
// stream then share their arenas, which last as long as the process.
bool GraphsAreSerial() {
  const char* const setting = std::getenv("INFINI_OPS_SERIAL_GRAPHS");
  return setting != nullptr && std::string_view(setting) == "1";
}

void ReleaseIdleMemory() {
  if (!has_memory) return;
  Memory& memory = TheMemory();
  const RelaxedCapture relaxed;
  for (int index = 0; index < GpuRuntime::DeviceCount(); ++index) {
    if (const cudaMemPool_t* pool = memory.pools.Find(index)) {
      CheckCuda(cudaMemPoolTrimTo(*pool, 0), "trimming a memory pool");
    }
  }
  const std::lock_guard<std::mutex> lock(memory.mutex);
  memory.blocks.remove_if([](const ArenaBlock& block) {
    return block.is_orphan && cudaFree(block.data) == cudaSuccess;
  });
}

[[maybe_unused]] const bool kRegistered = RegisterCache(ReleaseIdleMemory);

}  // namespace

void* AllocateInStreamOrder(const Context& context, std::size_t bytes) {
  if (!FactsOf(context).has_memory_pools) return TakeFromEventPool(context, bytes);
  const RelaxedCapture relaxed;  // Another thread's capture must not forbid this.
  const int index = context.device.index();
  const cudaMemPool_t pool = TheMemory().pools.Get(index, [&] { return MakePool(index); });
  void* data = nullptr;
  CheckCuda(cudaMallocFromPoolAsync(&data, bytes, pool, StreamOf(context)), "allocating scratch");
  return data;
}

void FreeInStreamOrder(void* data, cudaStream_t stream) noexcept {
  if (ReturnToEventPool(data, stream)) return;
  auto mode = cudaStreamCaptureModeRelaxed;
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  static_cast<void>(cudaFreeAsync(data, stream));
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
}

void* CaptureArena(const Context& context, ArenaUse use, std::size_t bytes) {
  const cudaStream_t stream = StreamOf(context);
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  CheckCuda(cudaStreamGetCaptureInfo(stream, &status, &capture, &graph), "querying the stream");
  if (status == cudaStreamCaptureStatusNone) return nullptr;
  if (status != cudaStreamCaptureStatusActive) {
    Fail(Error::Kind::kBackend, "the stream's capture has been invalidated");
  }

  const bool is_shared = GraphsAreSerial();
  if (is_shared) capture = kEveryCapture;
  const std::size_t size = BlockSize(bytes);
  Memory& memory = TheMemory();
  const std::lock_guard<std::mutex> lock(memory.mutex);
  ArenaBlock* free_block = nullptr;
  for (ArenaBlock& block : memory.blocks) {
    if (block.device != context.device || block.use != use) continue;
    if (block.is_orphan) {
      if (block.bytes == size) free_block = &block;
    } else if (block.capture == capture && block.stream == stream && block.bytes >= size) {
      return block.data;
    }
  }
  // Taking over a dead graph's block bounds the total without `cudaFree`, which would wait for
  // the whole device in the middle of a capture.
  if (free_block == nullptr) {
    void* data = AllocateZeroed(size);
    free_block = &memory.blocks.emplace_front(context.device, use, size, data);
  }
  free_block->capture = capture;
  free_block->stream = stream;
  if (is_shared) {
    free_block->is_orphan = false;
  } else {
    GiveToGraph(*free_block, graph);
  }
  return free_block->data;
}

}  // namespace infini::ops::gpu
