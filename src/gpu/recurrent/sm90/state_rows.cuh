#pragma once

// A warpgroup keeps 64 rows of a state in its accumulators. It computes the products of
// `chunks.cuh` transposed, so that each result is the next one's left operand and never leaves the
// registers: a row is an element of `v`, and a column is a token or an element of `k`.

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/fragment.cuh"
#include "gpu/recurrent/sm90/chunks.cuh"

namespace infini::ops::gpu::chunked {

inline constexpr int kWarpRows = 16, kConsumerRows = 64, kMaxConsumers = 2;

template <typename T>
struct Stage {
  KeyTile<T> q, k;
  HeadChunk<T> head;
  SwizzledTile<T, kChunkTokens, kConsumerRows> v[kMaxConsumers];
};

// Where a warp turns its outputs into runs of 16 bytes. The third piece avoids bank conflicts.
using OutputBuffer = uint4[kChunkTokens][3];

template <typename T>
class StateRows {
 public:
  // `warp` counts through the block's consumers, whose rows begin at `block_row`.
  __device__ __forceinline__ StateRows(const recurrent::DeltaRule<T>& rule, int64_t head,
                                       int block_row, int warp, OutputBuffer& buffer)
      : rule_(rule),
        head_(head),
        row_(block_row + warp * kWarpRows),
        warp_(warp),
        buffer_(buffer) {}

  __device__ __forceinline__ void Clear() {
#pragma unroll
    for (float& element : state_) element = 0;
  }

  template <typename State>
  __device__ __forceinline__ void Load(const RankedView<void, 4>& states, int64_t state) {
    State stored[kStateSums] = {};
    ForEachElement<State>(states, state,
                          [&](int i, const State* address) { stored[i] = *address; });
#pragma unroll
    for (int i = 0; i < kStateSums; ++i) state_[i] = ToFloat(stored[i]);
  }

  template <typename State>
  __device__ __forceinline__ void Store(const RankedView<void, 4>& states, int64_t state) const {
    ForEachElement<State>(states, state,
                          [&](int i, State* address) { *address = FromFloat<State>(state_[i]); });
  }

  // Takes the state through a chunk of `tokens` rows from `first_row` on. The arithmetic between
  // two products runs beside a third wherever it can.
  __device__ __forceinline__ void Advance(const Stage<T>& stage, int64_t first_row, int tokens) {
    const HeadChunk<T>& chunk = stage.head;
    float update[kTokenSums], out[kTokenSums];
    uint32_t state[kKeySteps][4], values[kChunkSteps][4], errors[kChunkSteps][4];
    LoadValues(stage, tokens, values);
    Pack(state_, state);
    WgmmaFence();
    Multiply(update, state, stage.k, /*accumulate=*/false);
    Multiply(out, state, stage.q, /*accumulate=*/false);

    const float decay = chunk.from_start[kChunkTokens - 1];
#pragma unroll
    for (float& element : state_) element *= decay;
    PinRegisters(state_);
    float error[kTokenSums];
#pragma unroll
    for (int i = 0; i < kTokenSums; i += 2) {
      float pair[2];
      Vector<T, 2>{values[i / 8][i / 2 % 4]}.ToFloats(pair);
      error[i] = pair[0];
      error[i + 1] = pair[1];
    }
    PinRegisters(error);
    const ColumnFactors from_start(chunk.from_start);
    WgmmaWait<1>();
    PinRegisters(update);
#pragma unroll
    for (int i = 0; i < kTokenSums; ++i) error[i] -= from_start[i] * update[i];
    Pack(error, errors);
    WgmmaFence();
    Multiply(update, errors, chunk.solve, /*accumulate=*/false);

    const ColumnFactors on_query(chunk.on_query), to_end(chunk.to_end);
    WgmmaWait<1>();
    PinRegisters(out);
    on_query.Scale(out);
    PinRegisters(out);
    WgmmaWait<0>();
    PinRegisters(update);
    uint32_t updates[kChunkSteps][4], faded_updates[kChunkSteps][4];
    Pack(update, updates);
    WgmmaFence();
    Multiply(out, updates, chunk.scores, /*accumulate=*/true);

    to_end.Scale(update);
    Pack(update, faded_updates);
    WgmmaFence();
    AddToState(faded_updates, stage.k);

    WgmmaWait<1>();
    PinRegisters(out);
    StoreOutputs(out, first_row, tokens);
    WgmmaWait<0>();
    PinRegisters(state_);
  }

 private:
  static constexpr int kTokenSums = kChunkTokens / 2, kStateSums = kKeyDim / 2;

  // One number for each token, of which a thread holds those of its accumulators' columns.
  class ColumnFactors {
   public:
    __device__ __forceinline__ explicit ColumnFactors(const float (&of_token)[kChunkTokens]) {
#pragma unroll
      for (int i = 0; i < kTokenSums; i += 4) {
        pairs_[i / 4] = *reinterpret_cast<const float2*>(&of_token[AccumulatorColumn(i)]);
      }
    }

    __device__ __forceinline__ float operator[](int i) const {
      return i % 2 == 0 ? pairs_[i / 4].x : pairs_[i / 4].y;
    }

    __device__ __forceinline__ void Scale(float (&sums)[kTokenSums]) const {
#pragma unroll
      for (int i = 0; i < kTokenSums; ++i) sums[i] *= (*this)[i];
    }

   private:
    float2 pairs_[kTokenSums / 4];
  };

  template <typename State, typename Visit>
  __device__ __forceinline__ void ForEachElement(const RankedView<void, 4>& states, int64_t state,
                                                 Visit visit) const {
    const int64_t stride = states.strides[3];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + AccumulatorRow(2 * half);
      // Both sizes are multiples of 8, so a tile of accumulators is all inside or all outside.
      const int columns = row < rule_.value_dim ? rule_.key_dim : 0;
      State* pair =
          static_cast<State*>(states.data) + states.Offset(state, head_, row, AccumulatorColumn(0));
#pragma unroll
      for (int i = 2 * half; i < kStateSums; i += 4, pair += 8 * stride) {
        if (AccumulatorColumnStep(i) >= columns) continue;
        visit(i, pair);
        visit(i + 1, pair + stride);
      }
    }
  }

  // The fragments are complete on return, as a `WgmmaFence` needs them to be.
  template <int kSteps>
  __device__ __forceinline__ static void Pack(const float (&sums)[8 * kSteps],
                                              uint32_t (&fragments)[kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      PackStep<T>(sums, step, fragments[step]);
      PinFragment(fragments[step]);
    }
  }

  // Starts `sums (+)= left @ right.T`, as a group of its own.
  template <int kSteps, typename Tile>
  __device__ __forceinline__ static void Multiply(float (&sums)[kTokenSums],
                                                  const uint32_t (&left)[kSteps][4],
                                                  const Tile& right, bool accumulate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Wgmma<T>(sums, left[step], DescriptorOf(right, step), accumulate || step > 0);
    }
    WgmmaCommit();
  }

  // Starts `state += updates @ keys`, as a group of its own.
  __device__ __forceinline__ void AddToState(const uint32_t (&updates)[kChunkSteps][4],
                                             const KeyTile<T>& keys) {
    const uint64_t first = WgmmaDescriptor(SharedAddress(&keys), KeyTile<T>::kBoxBytes);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      Wgmma<T, /*kTransposeB=*/true>(state_, updates[step],
                                     AdvanceDescriptor(first, step * kStepSize * kSwizzleBytes),
                                     /*accumulate=*/true);
    }
    WgmmaCommit();
  }

  // The token, and which of the warp's two pieces of it, that a lane names when a fragment of step
  // `step` is loaded or stored transposed.
  __device__ __forceinline__ static int NamedToken(int step) {
    return step * kStepSize + Lane() / 16 * 8 + Lane() % 8;
  }
  __device__ __forceinline__ static int NamedPiece() { return Lane() / 8 % 2; }

  __device__ __forceinline__ void LoadValues(const Stage<T>& stage, int tokens,
                                             uint32_t (&values)[kChunkSteps][4]) const {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const int piece = warp_ % 4 * 2 + NamedPiece();
      LdMatrixTrans(values[step],
                    SharedAddress(&PieceOf(stage.v[warp_ / 4], NamedToken(step), piece)));
    }
    if (tokens == kChunkTokens) return;
      // The rows past the end belong to another sequence, and may hold NaN.
#pragma unroll
    for (int i = 0; i < kTokenSums; i += 2) {
      const int left = tokens - AccumulatorColumn(i);
      values[i / 8][i / 2 % 4] &= left > 1 ? 0xffffffffU : left == 1 ? 0xffffU : 0U;
    }
  }

  __device__ __forceinline__ void StoreOutputs(const float (&out)[kTokenSums], int64_t first_row,
                                               int tokens) const {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      uint32_t fragment[4];
      PackStep<T>(out, step, fragment);
      StMatrixTrans(SharedAddress(&buffer_[NamedToken(step)][NamedPiece()]), fragment);
    }
    __syncwarp();
    const int piece = Lane() % 2, column = row_ + piece * kPieceSize;
    T* const first = rule_.out.At(first_row + Lane() / 2, head_) + column;
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const int token = step * kStepSize + Lane() / 2;
      const Vector<T, kPieceSize> run{buffer_[token][piece]};
      if (token < tokens && column < rule_.value_dim) {
        run.Store(first + step * kStepSize * rule_.out.strides[0]);
      }
    }
    __syncwarp();  // The next chunk overwrites the buffer.
  }

  const recurrent::DeltaRule<T>& rule_;
  const int64_t head_;
  const int row_, warp_;
  OutputBuffer& buffer_;
  float state_[kStateSums];
};

}  // namespace infini::ops::gpu::chunked
