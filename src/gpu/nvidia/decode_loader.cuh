#pragma once

// How one warp of the decode kernel brings keys and values into shared memory.

#include <cstdint>

#include "gpu/attention_split.cuh"
#include "gpu/index_guard.h"
#include "gpu/nvidia/ptx.cuh"
#include "ops/attention.h"

namespace infini::ops::gpu::decode {

constexpr int kTileKeys = 16;
constexpr int kChunkBytes = 16;

// A stage holds one tile: 16 rows of K, then 16 of V, each `kDim` elements in chunks of 16 bytes.
template <int kElementBytes, int kDim>
struct TileLayout {
  static constexpr int kChunkDims = kChunkBytes / kElementBytes;
  static constexpr int kChunks = kDim / kChunkDims;
  static constexpr int kRowBytes = kChunks * kChunkBytes;
  static constexpr int kStageBytes = 2 * kTileKeys * kRowBytes;
  static_assert(kChunks % 8 == 0, "the swizzle permutes groups of 8 chunks");

  // Swizzled so that neither 8 rows of one chunk (V, through `ldmatrix`) nor 2 rows of 4 chunks
  // (K) meet in a bank.
  __device__ static uint32_t Offset(int row, int chunk) {
    const int swizzle = (row & 1) << 2 | (row >> 1 & 3);
    return row * kRowBytes + (chunk & ~7) * kChunkBytes + ((chunk & 7) ^ swizzle) * kChunkBytes;
  }
};

// Copies a warp's tiles of one sequence. Every key is located by itself, so pages may have any
// size: lane `l` looks after row `l` of the stage. Keys past the end become zeros.
template <int kElementBytes, int kDim>
class TileLoader {
 public:
  using Layout = TileLayout<kElementBytes, kDim>;

  __device__ TileLoader(const Attention::Args& args, const attention::Sequence& sequence,
                        int kv_head, int end_key)
      : args_(args), sequence_(sequence), kv_head_(kv_head), end_key_(end_key) {}

  // Starts to find the tile at `first_key`, so that its page ids are there when `Copy` needs them.
  __device__ void Seek(int first_key) {
    const int key = first_key + lane_ % kTileKeys;
    exists_ = key < end_key_;
    token_ = sequence_.first_key + key;
    if (args_.block_table && exists_) {
      const auto position = static_cast<uint32_t>(token_);
      const auto page_size = static_cast<uint32_t>(args_.kv_tokens);
      page_bits_ = args_.block_table.Fetch(sequence_.index, position / page_size);
      token_ = position % page_size;
    }
  }

  __device__ void Copy(uint32_t stage) {
    const int64_t entry =
        args_.block_table ? args_.block_table.Widen(page_bits_) : sequence_.kv_entry;
    if (args_.block_table && exists_ && args_.CheckPage(entry)) {
      has_bad_page_ = true;
      bad_page_ = entry;
      exists_ = false;
    }
    const attention::Operand& source = lane_ < kTileKeys ? args_.k : args_.v;
    const uint64_t own_row = exists_ ? reinterpret_cast<uint64_t>(source.data) +
                                           source.Offset(entry, token_, kv_head_) * kElementBytes
                                     : 0;
    // Eight lanes copy 128 adjacent bytes, so that each request to the L2 is a whole line.
#pragma unroll
    for (int first_row = 0; first_row < 2 * kTileKeys; first_row += 4) {
      const int row = first_row + lane_ / 8;
      const auto* from = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, own_row, row));
      const int num_dims = first_row < kTileKeys ? args_.head_dim : args_.value_dim;
#pragma unroll
      for (int first_chunk = 0; first_chunk < Layout::kChunks; first_chunk += 8) {
        const int chunk = first_chunk + lane_ % 8;
        CpAsync16(stage + Layout::Offset(row, lane_ % 8) + first_chunk * kChunkBytes,
                  from + chunk * kChunkBytes,
                  from != nullptr && chunk * Layout::kChunkDims < num_dims);
      }
    }
  }

  // Reports the page ids that were out of range, and tells the whole warp whether there was one.
  __device__ bool ReportBadPages(const IndexGuard& guard) const {
    if (has_bad_page_) Report(guard, args_.CheckPage(bad_page_));
    return __any_sync(kAllLanes, has_bad_page_);
  }

 private:
  const Attention::Args& args_;
  const attention::Sequence& sequence_;
  const int kv_head_;
  const int end_key_;
  const int lane_ = static_cast<int>(threadIdx.x) % kWarpSize;
  uint64_t page_bits_ = 0;
  int64_t token_ = 0;
  int64_t bad_page_ = 0;
  bool exists_ = false;
  bool has_bad_page_ = false;
};

}  // namespace infini::ops::gpu::decode
