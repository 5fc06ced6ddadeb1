#pragma once

// What the platforms' `c10.h` share.

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <cstdint>

namespace infini::ops {

// The handle 1 of the CUDA-like runtimes, which is torch's default stream. As an external stream,
// an odd handle would be taken for an id in torch's own pool.
inline bool IsLegacyDefaultStream(const void* stream) {
  return reinterpret_cast<std::uintptr_t>(stream) == 1;
}

// For a torch that cannot adopt a stream. Gives `current`, and warns once unless that is known to
// be the stream which the caller asked for.
inline c10::Stream KeepCurrentStream(c10::Stream current, bool is_the_callers) {
  if (!is_the_callers) {
    TORCH_WARN_ONCE(
        "infiniops: this PyTorch cannot run on a stream that it did not create, so its operators "
        "stay on its current stream. They are not ordered with other work on the handle's stream, "
        "unless the two are the same.");
  }
  return current;
}

}  // namespace infini::ops
