#pragma once

// What both consumers of the ragged product do: walk the tiles and the ring, apply the gate, and
// send a warp's results out through shared memory, 16 rows at a time.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm90/tall/ragged/problem.cuh"

namespace infini::ops::gpu::tall::ragged {

template <typename Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Shared<Shape>& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

 protected:
  // Calls `visit` on each tile in which this warpgroup has columns. In the others it only takes its
  // turns in the ring, and calls `pass` for each.
  template <typename Visit, typename Pass>
  __device__ __forceinline__ void ForOwnTiles(const Visit& visit, const Pass& pass) {
    ForEachTile(
        shared_, [&](const QueuedTile<Shape>& queued) __attribute__((always_inline)) {
          if (Uniform(FirstColumn(queued.tile) < problem_.columns)) return visit(queued);
#pragma unroll 1
          for (int left = Uniform(queued.tile.k_tiles); left > 0;
               --left, cursor_.Advance(kStages)) {
            shared_.ring.full[cursor_.stage].Wait(cursor_.parity);
            __syncwarp();
            Release(cursor_.stage);
            pass();
          }
        });
  }

  // These two are the warpgroup's.
  __device__ __forceinline__ int FirstBox() const { return warp_ / 4 * 2; }
  __device__ __forceinline__ int FirstColumn(const Tile& tile) const {
    return problem_.ColumnOf(tile.column, FirstBox());
  }

  __device__ __forceinline__ void WaitForStage() const {
    shared_.ring.full[cursor_.stage].Wait(cursor_.parity);
    if (problem_.gathers) FenceProxyAsync();  // From `cp.async` to `wgmma`.
  }

  __device__ __forceinline__ void Release(int stage) const {
    if (Lane() == 0) shared_.ring.empty[stage].Arrive();
  }

  // From a descriptor in the first stage to that `bytes` further on in the current one.
  __device__ __forceinline__ uint64_t InStage(uint64_t first, uint32_t bytes) const {
    return AdvanceDescriptor(first, cursor_.stage * sizeof(shared_.stages[0]) + bytes);
  }

  // Calls `store` with a function that makes a pair of results from pairs of gates and of ups.
  template <typename Out, typename Store>
  __device__ __forceinline__ void WithGate(const Store& store) const {
    const Gate& gate = problem_.args.epilogue.gate;
    const auto with = [&](auto activation) {
      store([&](uint32_t gate_pair, uint32_t up_pair) {
        constexpr Activation kActivation = decltype(activation)::value;
        float gates[2], ups[2];
        Vector<Out, 2>{gate_pair}.ToFloats(gates);
        Vector<Out, 2>{up_pair}.ToFloats(ups);
        return PackPair<Out>(ApplyGate<kActivation, Out>(gate, gates[0], ups[0]),
                             ApplyGate<kActivation, Out>(gate, gates[1], ups[1]));
      });
    };
    if (gate.activation == Activation::kSilu) return with(ActivationConstant<Activation::kSilu>{});
    with(ActivationConstant<Activation::kSiluClamp>{});
  }

  __device__ __forceinline__ uint32_t BufferAddress(int row, int chunk) const {
    return SharedAddress(&shared_.out[warp_].at(row, chunk));
  }

  // This lane's share of copying the warp's buffer to a corner of a tile, and to places beyond that
  // corner. A row has `kChunks` of eight columns, evenly spread in the buffer.
  template <int kChunks>
  class Writer {
   public:
    __device__ __forceinline__ Writer(const Consumer& consumer, const Tile& tile, int row,
                                      int column)
        : buffer_(consumer.shared_.out[consumer.warp_]),
          stride_(consumer.problem_.args.out.row_stride) {
      row += Lane() / kChunks;
      column += Lane() % kChunks * 8;
      rows_ = tile.rows - row;
      columns_ = consumer.problem_.columns - column;
      corner_ = static_cast<uint16_t*>(consumer.problem_.args.out.data) +
                (tile.row + row) * stride_ + column;
    }

    __device__ __forceinline__ void Write(int row, int column) const {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarpRows; i += 32 / kChunks) {
        const Vector<uint16_t, 8> vector{
            buffer_.at(i + Lane() / kChunks, Lane() % kChunks * (4 / kChunks))};
        if (row + i < rows_ && column < columns_)
          vector.Store(corner_ + (row + i) * stride_ + column);
      }
      __syncwarp();
    }

   private:
    StoreBuffer& buffer_;
    std::int64_t stride_;
    int rows_, columns_;
    uint16_t* corner_;
  };

  const Problem& problem_;
  Shared<Shape>& shared_;
  const int warp_;
  const uint64_t rows_ = WgmmaDescriptor(SharedAddress(&shared_.stages[0].a));
  const uint64_t weights_ = WgmmaDescriptor(SharedAddress(&shared_.stages[0].b[FirstBox()]));
  RingCursor cursor_;
};

}  // namespace infini::ops::gpu::tall::ragged
