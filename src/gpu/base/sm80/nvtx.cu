// What NVIDIA's tools are told, in the NVTX domain `infini`: Nsight shows each call as a range.
// With no tool attached, NVTX's calls return at once.

#include "gpu/base/sm80/nvtx.h"

#include <nvtx3/nvToolsExt.h>
#if CUDART_VERSION >= 13000  // `__has_include` could find another toolkit's.
#include <nvtx3/nvToolsExtMemCudaRt.h>
#endif

#include <cstdlib>

#include "core/profiler_range.h"

namespace infini::ops {
namespace {

nvtxDomainHandle_t Domain() {
  static const nvtxDomainHandle_t kDomain = nvtxDomainCreateA("infini");
  return kDomain;
}

void Push(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(Domain(), &event);
}

void Pop() { nvtxDomainRangePop(Domain()); }

[[maybe_unused]] const bool kRegistered = RegisterRangeMarkers({Push, Pop});

}  // namespace

// Tools attach through this variable. `Domain()` cannot tell: compute-sanitizer's is null too.
bool gpu::HasNvtxTool() {
  static const bool kIsAttached = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  return kIsAttached;
}

void gpu::MarkInitialized([[maybe_unused]] const Context& context,
                          [[maybe_unused]] const void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef NVTX3EXT_CBID_nvtxMemCudaMarkInitialized
  const nvtxMemVirtualRangeDesc_t range{bytes, data};
  const nvtxMemMarkInitializedBatch_t batch{
      NVTX_EXT_COMPATID_MEM, sizeof(batch), NVTX_MEM_TYPE_VIRTUAL_ADDRESS, 1,
      sizeof(range),         &range};
  nvtxMemCudaMarkInitialized(Domain(), StreamOf(context), /*isPerThreadStream=*/0, &batch);
#endif
}

}  // namespace infini::ops
