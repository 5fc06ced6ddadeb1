// An expert layer on packed weights, for so few slots that hardly two share an expert. Each product
// is then a matrix times a vector, and two launches do it all, with no sort and no separate sum.
//
// A block makes 16 values, from several strips of weights. In the first kernel those are the gate's
// and the up's of one slot. In the second they are one strip of each of a token's experts. A warp
// has a part of one strip, which it prefetches to L2 and decodes straight from there. The vectors
// are in shared memory.

#include <algorithm>
#include <cstdint>
#include <cuda/annotated_ptr>

#include "gpu/base/sm90/bulk_copy.cuh"
#include "gpu/experts/layer/expert_of_slot.cuh"
#include "gpu/experts/layer/rows.h"
#include "gpu/experts/sm90/few_slots.h"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {
namespace {

constexpr int kMostSlots = 32;
// Of the chosen weights. Beyond it, the two launches saved are little beside the time to read them.
constexpr std::int64_t kMostWeightBytes = 64 << 20;
constexpr int kMostWarps = 32;
constexpr int kGateUpWarps = 36;  // That a multiprocessor holds, at 56 registers for a thread.
constexpr int kMostVectorBytes = 44 << 10;  // Of a block, which then needs no larger limit.

// One of the two products. Its `a` has the vectors.
struct SlotProduct {
  __device__ int PaddedWidth() const { return strip_tiles * kTileColumns; }

  experts::Projection args;
  ExpertOfSlot expert_of;
  IndexGuard tag_guard;
  bool has_row_scales = false;
  int strip_tiles = 0;
  int parts = 0;  // The warps that share a strip.
  int part_tiles = 0;
  int prefetched_tiles = 0;  // How far a warp's prefetches are ahead of its loads.
};

// Each warp's 16 sums. Those of one strip's parts are neighbours.
struct BlockSums {
  __device__ float OfStrip(int strip, int row, int parts) const {
    float total = 0;
#pragma unroll 1
    for (int part = 0; part < parts; ++part) total += of[strip * parts + part][row];
    return total;
  }

  float of[kMostWarps][kTileRows];
};

// A warp's part of a strip of one expert's matrix. Without an expert its sums are zeros.
template <typename T>
class StripPart {
 public:
  // Asks for all that does not depend on the vector.
  __device__ __forceinline__ StripPart(const SlotProduct& product, int expert, int strip, int part)
      : product_(product), first_tile_(part * product.part_tiles) {
    if (expert == product.expert_of.none()) return;
    const Product::Args& args = product.args;
    const PackedFormat& format = args.b.format;
    const char* const matrix = args.b.At<const char>(expert, 0, 0);
    tiles_ = min(product.part_tiles, product.strip_tiles - first_tile_);
    weights_ = matrix + kHeaderBytes + strip * format.StripBytes() +
               std::int64_t{first_tile_} * format.tile_bytes;
    if (ElectOne()) {
      BulkPrefetch(weights_, min(tiles_, product.prefetched_tiles) * format.tile_bytes);
    }
    __syncwarp();

    const int row = min(strip * kTileRows + OwnRow(), format.n - 1);
    if (product.has_row_scales) {
      scale_ = reinterpret_cast<const float*>(matrix + format.TrailerOffset())[row];
    }
    if (const MatrixView& bias = args.epilogue.addend; bias.data != nullptr && part == 0) {
      bias_ = args.epilogue.has_float32_addend ? *bias.At<const float>(expert, 0, row)
                                               : ToFloat(*bias.At<const T>(expert, 0, row));
    }
    if (!format.IsTagOf(matrix)) foreign_expert_ = expert;
  }

  // `vector` is in shared memory, and all 8 columns of `mma.sync` get it.
  __device__ __forceinline__ void Multiply(const T* vector, float (&out)[kTileRows]) const {
    const PackedFormat& format = product_.args.b.format;
    float sums[2][4] = {};  // Two chains, so that one need not wait for the other.
    float deficit = 1;
    VisitDecoder<T>(format, [&](auto tag) {
      using Decoder = TypeOf<decltype(tag)>;
      deficit = Decoder::kDeficit;
      uint32_t columns = SharedAddress(vector + first_tile_ * kTileColumns + Lane() / 8 * 8);
      const char* tile = weights_;
#pragma unroll 1
      for (int left = tiles_; left > 0; --left) {
        if (left > product_.prefetched_tiles && Lane() == 0) {
          BulkPrefetch(tile + product_.prefetched_tiles * format.tile_bytes, format.tile_bytes);
        }
        __syncwarp();
        // Or the weights would push the other kernels' code out of L2: 7% of a token on an H100.
        const char* const read_once =
            cuda::associate_access_property(tile, cuda::access_property::streaming{});
        AddTile(Decoder(read_once, format), columns, sums);
        tile += format.tile_bytes;
        columns += kTileColumns * sizeof(T);
      }
    });
    float sum = Lane() % 2 == 0 ? sums[0][0] + sums[1][0] : sums[0][2] + sums[1][2];
    sum = fmaf(sum, scale_ * deficit, bias_);
    if (foreign_expert_ >= 0) {
      product_.tag_guard.Report(foreign_expert_, kForeignTag);
      sum = bias_;
    }
    if (Lane() % 4 < 2) out[OwnRow()] = sum;
  }

 private:
  // Four lanes have the same two sums, and finish them in turn.
  __device__ static int OwnRow() { return AccumulatorRow(Lane() % 2 * 2); }

  template <typename Decoder>
  __device__ __forceinline__ static void AddTile(Decoder decoder, uint32_t columns,
                                                 float (&sums)[2][4]) {
    // These come first, since no load of a weight may be moved above one of them.
    uint32_t input[kTileBlocks][4];
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      LdMatrix(input[block], columns + block * (kTileColumns / kTileBlocks) * sizeof(T));
    }
    float unscaled[2][4] = {};
    auto& chains = Decoder::kHasTileScales ? unscaled : sums;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      Fragments weights;
      if constexpr (Decoder::kHasTileScales) {
        decoder.DecodeUnscaled(block, weights);
      } else {
        decoder.Decode(block, weights);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Mma<T>(chains[half], weights[half], input[block][2 * half], input[block][2 * half + 1]);
      }
    }
    if constexpr (Decoder::kHasTileScales) {
      const float2 scales = decoder.TileScales();
      sums[0][0] = fmaf(unscaled[0][0] + unscaled[1][0], scales.x, sums[0][0]);
      sums[0][2] = fmaf(unscaled[0][2] + unscaled[1][2], scales.y, sums[0][2]);
    }
  }

  const SlotProduct& product_;
  int first_tile_;
  int tiles_ = 0;
  const char* weights_ = nullptr;
  float scale_ = 1;
  float bias_ = 0;
  int foreign_expert_ = -1;
};

// Starts copying a row of `a` to shared memory, with zeros up to the last tile's end. The `threads`
// that share the row call it.
template <typename T>
__device__ __forceinline__ void CopyVector(const SlotProduct& product, int row, int thread,
                                           int threads, T* vector) {
  const T* const values = product.args.a.At<const T>(0, row, 0);
#pragma unroll 1
  for (int column = thread * kVectorSize<T>; column < product.PaddedWidth();
       column += threads * kVectorSize<T>) {
    const bool is_inside = column < product.args.k;
    CpAsync16(SharedAddress(vector + column), values + (is_inside ? column : 0), is_inside);
  }
  CpAsyncCommit();
}

// The grid is `[strips of the result, slots]`.
template <typename T>
__global__ void __launch_bounds__(kGateUpWarps / 3 * kWarpSize, 3)
    GateUpKernel(const __grid_constant__ SlotProduct product) {
  __shared__ BlockSums sums;
  T* const vector = DynamicSharedMemory<T>();
  const Gate& gate = product.args.epilogue.gate;
  const int warp = UniformWarpIndex(), second = warp >= product.parts ? 1 : 0, slot = blockIdx.y;
  const int strip = gate.is_interleaved ? 2 * blockIdx.x + second : second * gridDim.x + blockIdx.x;
  WaitForPreviousKernel();
  AllowNextKernel();  // No sooner, because that one reads its ids and weights without waiting.
  CopyVector(product, product.expert_of.TokenOf(slot), threadIdx.x, blockDim.x, vector);
  const StripPart<T> part(product, product.expert_of(slot), strip, warp - second * product.parts);
  CpAsyncWait<0>();
  __syncthreads();
  part.Multiply(vector, sums.of[warp]);
  __syncthreads();

  const int column = threadIdx.x;
  if (column >= kTileRows) return;
  const auto sum_of = [&](int half) {
    const int row = gate.is_interleaved ? 2 * column + half : half * kTileRows + column;
    return ToFloat(FromFloat<T>(sums.OfStrip(row / kTileRows, row % kTileRows, product.parts)));
  };
  *product.args.out.At<T>(0, slot, blockIdx.x * kTileRows + column) =
      FromFloat<T>(ApplyGate<T>(gate, sum_of(0), sum_of(1)));
}

// The grid is `[strips of the result, tokens]`.
template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    DownKernel(const __grid_constant__ SlotProduct product) {
  __shared__ BlockSums sums;
  __shared__ float weights[kMostWarps];
  const experts::Choices& choices = product.expert_of.choices;
  const int warp = UniformWarpIndex(), place = warp / product.parts, token = blockIdx.y;
  const int slot = token * choices.top_k + place, expert = product.expert_of(slot);
  const StripPart<T> part(product, expert, blockIdx.x, warp - place * product.parts);
  const int threads = product.parts * kWarpSize, thread = threadIdx.x - place * threads;
  if (thread == 0) {
    weights[place] = expert == product.expert_of.none() ? 0 : choices.weights.Real(token, place);
  }
  T* const vector = DynamicSharedMemory<T>() + place * product.PaddedWidth();
  WaitForPreviousKernel();
  AllowNextKernel();
  CopyVector(product, slot, thread, threads, vector);
  CpAsyncWait<0>();
  __syncthreads();
  part.Multiply(vector, sums.of[warp]);
  __syncthreads();

  const int column = blockIdx.x * kTileRows + threadIdx.x;
  if (threadIdx.x >= kTileRows || column >= product.args.n) return;
  float total = 0;
#pragma unroll 4
  for (int each = 0; each < choices.top_k; ++each) {
    total = fmaf(weights[each], sums.OfStrip(each, threadIdx.x, product.parts), total);
  }
  *product.args.out.At<T>(0, token, column) = FromFloat<T>(total);
}

// What a block of one of the kernels has.
struct BlockShape {
  int strips;
  int vectors;
  int wanted_warps;
};

// Blocks shrink so that all run at once. For 720 of them, that saves a seventh on an H100.
BlockShape GateUpShape(const Context& context, std::int64_t blocks) {
  const auto sharing = CeilDiv<std::int64_t>(blocks, FactsOf(context).multiprocessors);
  const auto warps = static_cast<int>(kGateUpWarps / std::max<std::int64_t>(sharing, 1));
  return {.strips = 2, .vectors = 1, .wanted_warps = std::clamp(warps, 4, 8)};
}

std::size_t VectorBytes(const experts::Projection& args, const BlockShape& block) {
  return block.vectors * RoundUp<std::int64_t>(args.k, kTileColumns) * sizeof(Half);
}

bool Suits(const experts::Projection& args, const BlockShape& block) {
  return SuitsPackedProduct(args) && block.strips <= kMostWarps &&
         VectorBytes(args, block) <= kMostVectorBytes;
}

void LaunchProduct(const Context& context, void (*kernel)(SlotProduct), SlotProduct product,
                   const BlockShape& block, dim3 grid) {
  // What all warps together may have prefetched and not yet read. It must stay in L2, and on an
  // H200 four times as much is up to 6% slower.
  constexpr std::int64_t kPrefetchedBytes = 4 << 20;
  const PackedFormat& format = product.args.b.format;
  product.has_row_scales = HasRowScales(format.layout);
  product.strip_tiles = CeilDiv(format.k, kTileColumns);
  product.part_tiles = CeilDiv(product.strip_tiles, std::max(block.wanted_warps / block.strips, 1));
  product.parts = CeilDiv(product.strip_tiles, product.part_tiles);
  const int warps = block.strips * product.parts;
  const std::int64_t resident_warps = std::min<std::int64_t>(
      std::int64_t{grid.x} * grid.y * warps, FactsOf(context).multiprocessors * kMostWarps);
  product.prefetched_tiles = static_cast<int>(std::min<std::int64_t>(
      CeilDiv(kPrefetchedBytes, resident_warps * format.tile_bytes), product.part_tiles));
  Launch(context, kernel, {grid, dim3(warps * kWarpSize), VectorBytes(product.args, block)},
         product);
}

bool PackedSlotsExpertLayer(const Context& context, const ExpertLayer::Args& args) {
  const int top_k = args.choices.top_k;
  if (!HasFewSlots(args) || args.num_tokens * top_k > kMostSlots || args.down.k % kTileRows != 0) {
    return false;
  }
  experts::Projection gate_up = args.gate_up, down = args.down;
  gate_up.m = down.m = args.num_tokens * top_k;
  static_cast<MatrixView&>(gate_up.a) = args.input;
  down.SetRows(nullptr);
  const BlockShape first = GateUpShape(context, down.k / kTileRows * down.m);
  const BlockShape second{.strips = top_k, .vectors = top_k, .wanted_warps = 18};
  if (!Suits(down, second) || !Suits(gate_up, first)) return false;
  const std::int64_t expert_bytes =
      gate_up.b.format.TrailerOffset() + down.b.format.TrailerOffset();
  if (down.m * expert_bytes > kMostWeightBytes) return false;

  const SlotRows inner(context, args, down.k);
  static_cast<MatrixView&>(down.a) = gate_up.out = inner.view();
  down.out = args.out;
  const ExpertOfSlot expert_of(context, args.choices);
  const bool is_half = args.dtype() == DataType::kFloat16;
  LaunchProduct(context, is_half ? GateUpKernel<Half> : GateUpKernel<BFloat16>,
                {gate_up, expert_of, IndexGuard(context, "w1")}, first,
                dim3(down.k / kTileRows, gate_up.m));
  LaunchProduct(context, is_half ? DownKernel<Half> : DownKernel<BFloat16>,
                {down, expert_of, IndexGuard(context, "w2")}, second,
                dim3(CeilDiv<std::int64_t>(down.n, kTileRows), args.num_tokens));
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertLayer, PackedSlotsExpertLayer, Level::kSm90,
                      Features(kHalfFloats, kPackedFeatures, experts::kIdTypes), /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu::packed
