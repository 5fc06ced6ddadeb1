#pragma once

// Cambricon's CNRT.

#include <cnrt.h>

#include <cstddef>

#include "core/check.h"
#include "runtime/runtime.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kCambricon> {
  using Stream = cnrtQueue_t;

  static int DeviceCount() {
    unsigned count = 0;
    return cnrtGetDeviceCount(&count) == cnrtSuccess ? static_cast<int>(count) : 0;
  }

  static int ExchangeDevice(int index) {
    int previous = 0;
    Check(cnrtGetDevice(&previous), "reading the current device");
    if (previous != index) Check(cnrtSetDevice(index), "selecting the device");
    return previous;
  }

  static void* Allocate(std::size_t bytes) {
    void* data = nullptr;
    Check(cnrtMalloc(&data, bytes), "allocating device memory", Error::Kind::kOutOfMemory);
    return data;
  }

  static void Free(void* data) { Check(cnrtFree(data), "freeing device memory"); }
  static void Synchronize(Stream stream) { Check(cnrtQueueSync(stream), "waiting for the queue"); }
  static void SynchronizeDevice() { Check(cnrtSyncDevice(), "waiting for the device"); }

  // Both are done when they return, and are on no stream.
  static void Upload(void* device, const void* host, std::size_t bytes) {
    Check(cnrtMemcpy(device, const_cast<void*>(host), bytes, cnrtMemcpyHostToDev),
          "copying to the device");
  }
  static void Download(void* host, const void* device, std::size_t bytes) {
    Check(cnrtMemcpy(host, const_cast<void*>(device), bytes, cnrtMemcpyDevToHost),
          "copying from the device");
  }

 private:
  static void Check(cnrtRet_t status, const char* action,
                    Error::Kind kind = Error::Kind::kBackend) {
    if (status != cnrtSuccess) Fail(kind, action, " failed: ", cnrtGetErrorStr(status));
  }
};

}  // namespace infini::ops
