#pragma once

// Huawei's AscendCL. The host program, or torch_npu, calls `aclInit`.

#include <acl/acl.h>

#include <cstddef>
#include <cstdint>

#include "core/check.h"
#include "runtime/runtime.h"

namespace infini::ops {

inline void CheckAcl(aclError status, const char* action,
                     Error::Kind kind = Error::Kind::kBackend) {
  if (status == ACL_SUCCESS) return;
  const char* const detail = aclGetRecentErrMsg();
  Fail(kind, action, " failed with status ", status, ". ", detail != nullptr ? detail : "");
}

template <>
struct Runtime<Device::Type::kAscend> {
  using Stream = aclrtStream;

  static int DeviceCount() {
    std::uint32_t count = 0;
    return aclrtGetDeviceCount(&count) == ACL_SUCCESS ? static_cast<int>(count) : 0;
  }

  static int ExchangeDevice(int index) {
    std::int32_t previous = 0;
    // A thread has no device until it sets one, and then there is none to go back to.
    const bool has_device = aclrtGetDevice(&previous) == ACL_SUCCESS;
    if (!has_device || previous != index) CheckAcl(aclrtSetDevice(index), "selecting the device");
    return has_device ? previous : index;
  }

  static void* Allocate(std::size_t bytes) {
    void* data = nullptr;
    CheckAcl(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST), "allocating device memory",
             Error::Kind::kOutOfMemory);
    return data;
  }

  static void Free(void* data) { CheckAcl(aclrtFree(data), "freeing device memory"); }
  static void Synchronize(Stream stream) {
    CheckAcl(aclrtSynchronizeStream(stream), "waiting for the stream");
  }
  static void SynchronizeDevice() { CheckAcl(aclrtSynchronizeDevice(), "waiting for the device"); }

  // Both are done when they return, and are on no stream.
  static void Upload(void* device, const void* host, std::size_t bytes) {
    CheckAcl(aclrtMemcpy(device, bytes, host, bytes, ACL_MEMCPY_HOST_TO_DEVICE),
             "copying to the device");
  }
  static void Download(void* host, const void* device, std::size_t bytes) {
    CheckAcl(aclrtMemcpy(host, bytes, device, bytes, ACL_MEMCPY_DEVICE_TO_HOST),
             "copying from the device");
  }
};

}  // namespace infini::ops
