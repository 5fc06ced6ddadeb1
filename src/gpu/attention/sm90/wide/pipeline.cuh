#pragma once

// What the warps of the Hopper kernel for wide heads share: its parameters and its shared memory.

#include <cstdint>

#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/base/sm90/tensor_map.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::wide {

inline constexpr int kStages = 2;
inline constexpr int kPieceStages = 4;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads;

// fp16 or bf16, which are moved alike.
using Element = uint16_t;
inline constexpr int kBoxDims = kSwizzleColumns<Element>;

// The queries of a tile, or a block of keys or values.
using Rows = SwizzledTile<Element, kTileRows, kMaxKeyDims>;
static_assert(kTileRows == kBlockKeys);

// How the rows of a tensor arrive in `Rows`: in boxes of 128 bytes, and padded with zeros to 512
// elements or to 576. A box of fp8 lands on the last of the boxes that it is widened to.
struct RowFormat {
  __device__ int boxes() const {
    return (bytes > kMaxValueDims * element_bytes ? 1 : 0) + 4 * element_bytes;
  }
  __device__ int PlaceOf(int box) const {
    return element_bytes == 1 ? min(2 * box + 1, Rows::kBoxes - 1) : box;
  }

  int element_bytes;
  int bytes;
};

struct Params : Call {
  __device__ bool HasFloat8() const { return k_format.element_bytes == 1; }

  RowFormat k_format, v_format;
  CUtensorMap k_map, v_map;  // As `[entry, head, token, dim]`.
  bool uses_tma;
};

// What the first consumer leaves for the second: the weights of each block, and then the piece's
// states. Each thread writes to its twin there.
struct Handover {
  uint4 weights[kBlockKeys / 16][kWarpgroupThreads];
  float2 corrections[kWarpgroupThreads];
  SoftmaxState states[kTileRows];
  Mbarrier full, empty;
};

// Named barriers: two between the consumers, and one within the first.
enum Barrier { kQueriesFull = 1, kStageWidened, kValuesCleaned };

struct Shared {
  __device__ __forceinline__ void InitBarriers(const Params& params) {
    for (int i = 0; i < kPieceStages; ++i) {
      piece_ring.full[i].Init(1);
      piece_ring.empty[i].Init((params.uses_tma ? 1 : kLoaderWarps) * 32 + kConsumerThreads);
    }
    for (int i = 0; i < kStages; ++i) {
      ring.full[i].Init(params.uses_tma ? 1 : 2 * kLoaderWarps * 32);
      ring.empty[i].Init(params.plan.cluster_size > 1 ? 2 * kConsumerThreads / 32
                                                      : kConsumerThreads);
    }
    handover.full.Init(kWarpgroupThreads);
    handover.empty.Init(kWarpgroupThreads);
    FenceMbarrierInit();
  }

  // The piece at `position`, or null after the last.
  __device__ __forceinline__ Piece* AwaitPiece(RingCursor position) {
    piece_ring.full[position.stage].Wait(position.parity);
    return Uniform(pieces[position.stage].num_blocks) != 0 ? &pieces[position.stage] : nullptr;
  }

  // Calls `use(piece)` for each piece of this thread block.
  template <typename Use>
  __device__ __forceinline__ void ForEachPiece(Use use) {
    for (RingCursor position; Piece* piece = AwaitPiece(position); position.Advance(kPieceStages)) {
      use(*piece);
      piece_ring.empty[position.stage].Arrive();
    }
  }

  Rows q;
  Rows stages[kStages];
  Handover handover;
  Piece pieces[kPieceStages];
  RingBarriers<kStages> ring;
  RingBarriers<kPieceStages> piece_ring;
};

static_assert(sizeof(Shared) <= 227 * 1024);

}  // namespace infini::ops::gpu::wide
