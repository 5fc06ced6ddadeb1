#pragma once

// Where `Scratch` gets its memory. Vendors differ in what they offer for this.

#include <cstddef>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

// Powers of two let blocks be reused, and keep all the outgrown ones under twice the largest.
inline std::size_t BlockSize(std::size_t bytes) {
  std::size_t size = 1 << 16;
  while (size < bytes) size *= 2;
  return size;
}

void* AllocateInStreamOrder(const Context& context, std::size_t bytes);
void FreeInStreamOrder(void* data, cudaStream_t stream) noexcept;

enum class ArenaUse { kScratch, kCounters };

// Null unless the call's stream is being captured. Otherwise at least `bytes`, zero at first,
// which only this stream's part of this graph uses, and which live as long as it can replay.
void* CaptureArena(const Context& context, ArenaUse use, std::size_t bytes);

}  // namespace infini::ops::gpu
