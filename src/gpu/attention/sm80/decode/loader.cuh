#pragma once

// How a warp of the decode kernel brings keys and values into shared memory.

#include <cstdint>

#include "gpu/attention/sm80/decode/schedule.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/sm80/ptx.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::decode {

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
  __device__ static uint32_t Offset(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle = (row & 1) << 2 | (row >> 1 & 3);
    return row * kRowBytes + (chunk & ~7U) * kChunkBytes + ((chunk & 7) ^ swizzle) * kChunkBytes;
  }
};

// As `CpAsync16`, for bytes that are read once. They leave the L2 first, which on an H100 makes a
// long read 3% faster.
__device__ __forceinline__ void CpAsync16Streaming(uint32_t shared, const void* global, bool skip) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred skip; setp.ne.b32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; }" ::"r"(shared),
      "l"(global), "r"(static_cast<int>(skip)), "l"(policy)
      : "memory");
}

// Copies the tiles of one KV head. Every key is located by itself, so pages may have any size: lane
// `l` finds row `l` of the stage, as a 32-bit count of chunks. Keys past the end become zeros.
template <int kElementBytes, int kDim>
class TileLoader {
 public:
  using Layout = TileLayout<kElementBytes, kDim>;

  __device__ TileLoader(const Attention::Args& args, const Plan& plan, int kv_head)
      : args_(args), plan_(plan) {
    const attention::Operand& source = lane_ < kTileKeys ? args.k : args.v;
    entry_stride_ = static_cast<uint32_t>(source.entry_stride / Layout::kChunkDims);
    token_stride_ = static_cast<uint32_t>(source.token_stride / Layout::kChunkDims);
    head_offset_ = static_cast<uint32_t>(kv_head * source.head_stride / Layout::kChunkDims);
  }

  // The loader goes from one piece to the next by itself, so that the ring never runs empty.
  __device__ void Begin(const PieceList& pieces, int count) {
    pieces_ = pieces;
    count_ = count;
    piece_ = -1;
    bad_pieces_ = 0;
    NextPiece();
    FetchPage();
  }

  // Does nothing after the last tile.
  __device__ void CopyNext(uint32_t stage, const IndexGuard& guard) {
    if (piece_ == count_) return;
    const int32_t row = OwnRow(guard);
    position_ += kTileKeys;
    if (position_ - lane_ % kTileKeys >= end_) NextPiece();
    // Loads return in order: asked for after the tile, the next page id would wait for all of it.
    FetchPage();
    Copy(stage, row);
  }

  // Whether a page id of that piece was out of range. The whole warp calls.
  __device__ bool MetBadPage(int piece) const {
    return __any_sync(kAllLanes, (bad_pieces_ >> piece & 1) != 0);
  }

 private:
  static constexpr int32_t kNoRow = INT32_MIN;

  __device__ void NextPiece() {
    position_ = end_ = 0;
#pragma unroll 1
    while (++piece_ < count_) {
      const Piece& piece = pieces_[piece_];
      if (piece.keys.end <= piece.keys.begin) continue;
      const auto first_key = static_cast<uint32_t>(piece.sequence.first_key);
      sequence_ = static_cast<int>(piece.sequence.index);
      position_ = first_key + piece.keys.begin + lane_ % kTileKeys;
      end_ = first_key + piece.keys.end;
      entry_ = piece.sequence.kv_entry;
      return;
    }
  }

  __device__ void FetchPage() {
    token_ = position_;
    if (!args_.block_table) return;
    const uint32_t column = plan_.page_size.Quotient(position_);
    token_ -= column * static_cast<uint32_t>(args_.kv_tokens);
    if (position_ < end_) entry_ = args_.block_table.Fetch(sequence_, column);
  }

  __device__ int32_t OwnRow(const IndexGuard& guard) {
    const int64_t entry = args_.block_table ? args_.block_table.Widen(entry_) : entry_;
    if (position_ >= end_) return kNoRow;
    if (args_.block_table && args_.CheckPage(entry)) {
      guard.Report(args_.CheckPage(entry));
      bad_pieces_ |= 1U << piece_;
      return kNoRow;
    }
    return static_cast<int32_t>(static_cast<uint32_t>(entry) * entry_stride_ +
                                token_ * token_stride_ + head_offset_);
  }

  __device__ void Copy(uint32_t stage, int32_t own_row) const {
    // Eight lanes copy 128 adjacent bytes, so that each request to the L2 is a whole line.
    const uint32_t own_chunk = lane_ % 8;
    int32_t rows[2 * kTileKeys / 4];
#pragma unroll
    for (int i = 0; i < 2 * kTileKeys / 4; ++i)
      rows[i] = __shfl_sync(kAllLanes, own_row, 4 * i + lane_ / 8);
#pragma unroll
    for (int i = 0; i < 2 * kTileKeys / 4; ++i) {
      const bool is_key = 4 * i < kTileKeys;
      const auto* from =
          static_cast<const uint4*>(is_key ? args_.k.data : args_.v.data) + own_chunk + rows[i];
      const uint32_t to =
          stage + Layout::Offset(4 * i % 8 + lane_ / 8, own_chunk) + i / 2 * 8 * Layout::kRowBytes;
      const auto num_dims = static_cast<uint32_t>(is_key ? args_.head_dim : args_.value_dim);
#pragma unroll
      for (int chunk = 0; chunk < Layout::kChunks; chunk += 8) {
        CpAsync16Streaming(
            to + chunk * kChunkBytes, from + chunk,
            rows[i] == kNoRow || (own_chunk + chunk) * Layout::kChunkDims >= num_dims);
      }
    }
  }

  const Attention::Args& args_;
  const Plan& plan_;
  const uint32_t lane_ = threadIdx.x;
  uint32_t entry_stride_;
  uint32_t token_stride_;
  uint32_t head_offset_;

  const Piece* pieces_ = nullptr;
  int count_ = 0;
  int piece_ = 0;
  uint32_t bad_pieces_ = 0;  // A bit for each.

  int sequence_ = 0;
  uint32_t end_ = 0;
  // This lane's key in the next tile.
  uint32_t position_ = 0;
  uint64_t entry_ = 0;  // With pages, as `Indices::Fetch` gave it.
  uint32_t token_ = 0;
};

}  // namespace infini::ops::gpu::decode
