// Shows each call in Nsight, as a range in the NVTX domain `infini`. With no tool attached, NVTX's
// calls return at once.

#include <nvtx3/nvToolsExt.h>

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
}  // namespace infini::ops
