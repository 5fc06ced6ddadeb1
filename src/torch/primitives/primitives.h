#pragma once

// The core's internal primitives in ATen calls. They stand behind the hand-written slots, and let
// a platform whose operator library has no rotation, cache write or attention run a whole model.

#include <ATen/core/Tensor.h>

#include "core/context.h"
#include "primitives/attention/attention.h"
#include "primitives/attention/cache_append.h"
#include "primitives/attention/padding.h"
#include "primitives/cache/rotate_heads.h"
#include "primitives/cache/write_cache.h"

namespace infini::ops::torch_backend {

// These two never wait for the device.
bool TorchRotateHeads(const Context& context, const RotateHeads::Args& args);
bool TorchWriteCache(const Context& context, const WriteCache::Args& args);

// These three read lengths and page ids on the host, and work a sequence at a time.
bool TorchAttend(const Context& context, const Attention::Args& args);
bool TorchAppendAndAttend(const Context& context, const CacheAppend::Args& args);
bool TorchFinishPadding(const Context& context, const AttentionPadding::Args& args);

// `heads` in fp32 with its first pairs turned; `cos` and `sin` broadcast to `[..., heads, pairs]`.
at::Tensor Turned(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin,
                  bool is_neox);

// `values / scale`, saturated, as the bytes of `format`: torch cannot index fp8 everywhere.
at::Tensor Quantized(const at::Tensor& values, const at::Tensor& scale, DataType format);

}  // namespace infini::ops::torch_backend
