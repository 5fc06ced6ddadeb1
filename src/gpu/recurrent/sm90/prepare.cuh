#pragma once

// What a chunk needs that does not depend on the state: see `chunks.cuh`.
//
// A block is one warpgroup. It takes one chunk of a pair of value heads that share their keys, and
// so the two products with `K.T`. Then each thread finds one row of one head's inverse, in fp32.

#include "gpu/base/fast_math.cuh"
#include "gpu/base/scan.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/recurrent/sm90/chunks.cuh"

namespace infini::ops::gpu::chunked {

inline constexpr int kPairHeads = kWarpgroupThreads / kChunkTokens;

template <typename T>
struct PrepareParams {
  recurrent::DeltaRule<T> rule;
  Prepared<T> prepared;
  Divisor pairs, key_heads;  // `pairs` of value heads for each key head.
};

template <typename T>
struct PrepareShared {
  // One after the other.
  union {
    struct {
      KeyTile<T> q, k;
    } inputs;
    float lower[kPairHeads][kChunkTokens][kChunkTokens + 8];  // Padded, against bank conflicts.
    SquareTile<T> solve[kPairHeads];
  };
  SquareTile<T> scores[kPairHeads];
  float log2_from_start[kPairHeads][kChunkTokens];
  float beta[kPairHeads][kChunkTokens];
  float query_factor[kChunkTokens];
};

template <typename T>
class ChunkPreparer {
 public:
  // The chunk has `tokens` rows from `first_row` on.
  __device__ __forceinline__ ChunkPreparer(const PrepareParams<T>& params, PrepareShared<T>& shared,
                                           int64_t slot, int64_t key_head, int64_t pair,
                                           int64_t first_row, int tokens)
      : rule_(params.rule),
        shared_(shared),
        key_head_(key_head),
        first_head_(key_head * rule_.group + pair * kPairHeads),
        first_row_(first_row),
        tokens_(tokens),
        heads_(static_cast<int>(min(rule_.group - pair * kPairHeads, int64_t{kPairHeads}))),
        keys_(pair == 0 ? params.prepared.keys + slot * rule_.key_heads + key_head : nullptr),
        chunks_(params.prepared.heads + slot * rule_.heads + first_head_) {}

  __device__ __forceinline__ void Run() {
    const int head = UniformWarpIndex() / 2, row = static_cast<int>(threadIdx.x) % kChunkTokens;
    const bool has_head = head < heads_;
    LoadInputs();
    FenceProxyAsync();  // `wgmma` reads them next.
    __syncthreads();
    if (has_head) StoreFactors(head, row);
    if (keys_ != nullptr) CopyOut<kWarpgroupThreads>(shared_.inputs.k, *keys_);
    MultiplyByKeys();
    __syncthreads();

    float inverse[kChunkTokens];
    if (has_head) InvertRow(head, row, inverse);
    __syncthreads();  // `solve` takes the place of `lower`.
    if (has_head) StageSolveRow(head, row, inverse);
    __syncthreads();
    if (has_head) {
      CopyOut<kChunkTokens>(shared_.solve[head], chunks_[head].solve);
      CopyOut<kChunkTokens>(shared_.scores[head], chunks_[head].scores);
    }
  }

 private:
  using Piece = Vector<T, kPieceSize>;
  static constexpr int kRowPieces = kKeyDim / kPieceSize;
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kRowPieces;
  static constexpr int kPasses = kChunkTokens / kRowsAtOnce;
  static constexpr int kSums = kChunkTokens / 2;

  __device__ __forceinline__ void LoadInputs() const {
    const int piece = static_cast<int>(threadIdx.x % kRowPieces), column = piece * kPieceSize;
    const int first = static_cast<int>(threadIdx.x / kRowPieces);
    const int rows = column < rule_.key_dim ? tokens_ : 0;
    const T* query = rule_.q.At(first_row_ + first, key_head_) + column;
    const T* key = rule_.k.At(first_row_ + first, key_head_) + column;
    Piece q[kPasses] = {}, k[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (first + pass * kRowsAtOnce < rows) {
        q[pass] = Piece::Load(query);
        k[pass] = Piece::Load(key);
      }
      query += kRowsAtOnce * rule_.q.strides[0];
      key += kRowsAtOnce * rule_.k.strides[0];
    }
    if (const int warp = UniformWarpIndex(); warp < heads_) LoadGates(warp);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + pass * kRowsAtOnce;
      // Queries stay as they are, and their factor goes on the results.
      const float query_factor = rule_.scale * NormFactorOf(q[pass]);
      if (piece == 0) shared_.query_factor[row] = query_factor;
      PieceOf(shared_.inputs.q, row, piece) = q[pass].word;

      const float key_factor = NormFactorOf(k[pass]);
      float floats[kPieceSize];
      k[pass].ToFloats(floats);
      PieceOf(shared_.inputs.k, row, piece) =
          Piece::Generate([&](int i) { return floats[i] * key_factor; }).word;
    }
  }

  // Of the row that neighbouring lanes have the pieces of.
  __device__ __forceinline__ float NormFactorOf(Piece piece) const {
    float floats[kPieceSize], squares = 0;
    piece.ToFloats(floats);
#pragma unroll
    for (const float x : floats) squares += x * x;
    return rule_.NormFactor(WarpReduce<kRowPieces>(squares, Sum{}));
  }

  // By one warp, with two tokens to a lane.
  __device__ __forceinline__ void LoadGates(int head) const {
    // A stronger decay leaves nothing either. It would cost the running sum its precision, and -inf
    // would make NaN of the differences.
    constexpr float kLeastLogDecay = -64;
    const int first = 2 * Lane();
    recurrent::Gates::Bits bits[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      bits[i] = rule_.gates.Fetch(first_row_ + min(first + i, tokens_ - 1), first_head_ + head);
    }
    float log2_decay[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const recurrent::TokenGates gates =
          first + i < tokens_ ? rule_.gates.Decode(bits[i]) : recurrent::TokenGates{};
      log2_decay[i] = element::AtLeast(gates.log_decay, kLeastLogDecay) * kLog2E;
      shared_.beta[head][first + i] = gates.beta;
    }
    const float through = WarpInclusiveSum(log2_decay[0] + log2_decay[1]);
    shared_.log2_from_start[head][first] = through - log2_decay[1];
    shared_.log2_from_start[head][first + 1] = through;
  }

  __device__ __forceinline__ void StoreFactors(int head, int token) const {
    const float* const sums = shared_.log2_from_start[head];
    const float from_start = FastExp2(sums[token]);
    chunks_[head].from_start[token] = from_start;
    chunks_[head].on_query[token] = from_start * shared_.query_factor[token];
    chunks_[head].to_end[token] = FastExp2(sums[kChunkTokens - 1] - sums[token]);
  }

  // Fills `lower` and `scores`.
  __device__ __forceinline__ void MultiplyByKeys() const {
    float k_k[kSums], q_k[kSums];
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const uint64_t keys = DescriptorOf(shared_.inputs.k, step);
      Wgmma<T>(k_k, keys, keys, /*accumulate=*/step > 0);
      Wgmma<T>(q_k, DescriptorOf(shared_.inputs.q, step), keys, /*accumulate=*/step > 0);
    }
    WgmmaCommit();
    WgmmaWait<0>();
    PinRegisters(k_k);
    PinRegisters(q_k);
    __syncthreads();  // `lower` takes the place of the inputs.
#pragma unroll 1
    for (int head = 0; head < heads_; ++head) ApplyDecay(head, k_k, q_k);
  }

  // Of `lower`, only the part strictly below the diagonal means anything.
  __device__ __forceinline__ void ApplyDecay(int head, const float (&k_k)[kSums],
                                             const float (&q_k)[kSums]) const {
    const int warp_row = static_cast<int>(threadIdx.x) / 32 * 16;
    const float* const sums = shared_.log2_from_start[head];
    float scores[kSums];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + AccumulatorRow(2 * half);
      const float row_sum = sums[row], beta = shared_.beta[head][row];
      const float query_factor = shared_.query_factor[row];
#pragma unroll
      for (int i = 2 * half; i < kSums; i += 4) {
        const int column = AccumulatorColumn(i);
        const float2 column_sums = *reinterpret_cast<const float2*>(sums + column);
        const float first = column <= row ? FastExp2(row_sum - column_sums.x) : 0.0F;
        const float second = column < row ? FastExp2(row_sum - column_sums.y) : 0.0F;
        *reinterpret_cast<float2*>(&shared_.lower[head][row][column]) = {
            beta * k_k[i] * first, beta * k_k[i + 1] * second};
        scores[i] = query_factor * q_k[i] * first;
        scores[i + 1] = query_factor * q_k[i + 1] * second;
      }
    }
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      uint32_t fragment[4];
      PackStep<T>(scores, step, fragment);
      const int row = warp_row + Lane() % 16, piece = 2 * step + Lane() / 16;
      StMatrix(SharedAddress(&PieceOf(shared_.scores[head], row, piece)), fragment);
    }
  }

  // Solves `x @ (I + lower) = I[row]` from the last element to the first.
  __device__ __forceinline__ void InvertRow(int head, int row, float (&x)[kChunkTokens]) const {
    constexpr int kHalf = kChunkTokens / 2;
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) x[i] = i == row ? 1.0F : 0.0F;
    // The upper rows have only zeros in their second half.
    if (row >= kHalf) Eliminate<kChunkTokens - 1, kHalf>(head, x);
    Eliminate<kHalf - 1, 1>(head, x);
  }

  // Takes elements `kKnown` down to `kLast` out of those before them.
  template <int kKnown, int kLast>
  __device__ __forceinline__ void Eliminate(int head, float (&x)[kChunkTokens]) const {
#pragma unroll
    for (int first = (kKnown - 1) / 4 * 4; first >= 0; first -= 4) {
      const auto lower = Vector<float, 4>::Load(&shared_.lower[head][kKnown][first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < kKnown) x[first + i] -= x[kKnown] * lower[i];
      }
    }
    if constexpr (kKnown > kLast) Eliminate<kKnown - 1, kLast>(head, x);
  }

  __device__ __forceinline__ void StageSolveRow(int head, int row,
                                                const float (&inverse)[kChunkTokens]) const {
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += kPieceSize) {
      const Piece piece = Piece::Generate(
          [&](int i) { return inverse[first + i] * shared_.beta[head][first + i]; });
      PieceOf(shared_.solve[head], row, first / kPieceSize) = piece.word;
    }
  }

  // By an aligned group of `kThreads`.
  template <int kThreads, typename Tile>
  __device__ __forceinline__ static void CopyOut(const Tile& source, Tile& target) {
    const unsigned first = threadIdx.x % kThreads * kPieceSize;
    const T* const from = reinterpret_cast<const T*>(&source) + first;
    T* const to = reinterpret_cast<T*>(&target) + first;
#pragma unroll
    for (unsigned i = 0; i < sizeof(Tile) / sizeof(T); i += kThreads * kPieceSize) {
      Piece::Load(from + i).Store(to + i);
    }
  }

  const recurrent::DeltaRule<T>& rule_;
  PrepareShared<T>& shared_;
  const int64_t key_head_, first_head_, first_row_;
  const int tokens_, heads_;
  KeyTile<T>* const keys_;  // Null if another block stores them.
  HeadChunk<T>* const chunks_;
};

template <typename T>
__global__ void __launch_bounds__(kWarpgroupThreads, 4)
    PrepareChunksKernel(const __grid_constant__ PrepareParams<T> params) {
  extern __shared__ __align__(1024) char chunked_shared[];
  auto& shared = *reinterpret_cast<PrepareShared<T>*>(chunked_shared);
  const recurrent::Batch& batch = params.rule.batch;
  WaitForPreviousKernel();
  AllowNextKernel();  // No sooner: see `LaunchTokenSteps`.
  int64_t slot = blockIdx.x;
  const int64_t pair = params.pairs.Split(slot), key_head = params.key_heads.Split(slot);
  const recurrent::Sequence sequence = batch.Resolve(Chunks::SequenceOf(batch, slot));
  const int64_t begin = Chunks::BeginOf(sequence, slot);
  const bool is_used = sequence.length >= kLeastTokens && begin >= 0 && begin < sequence.length;
  const int tokens =
      Uniform(is_used ? static_cast<int>(min(sequence.length - begin, int64_t{kChunkTokens})) : 0);
  if (tokens == 0) return;
  ChunkPreparer<T>(params, shared, slot, key_head, pair, sequence.first + begin, tokens).Run();
}

}  // namespace infini::ops::gpu::chunked
