// `linear` for up to 64 rows, at any size, alignment and dtype. A block owns 128 rows of weights
// and a stretch of the sum, which is split until the device is full; `FinishSums` then adds the
// parts. Both operands pass through a ring in shared memory, 128 bytes of each row at a time.
// A warp has 32 rows of weights by half of the tokens, laid out as `Mma` leaves them.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/finish_sums.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kTileRows = 128;
constexpr int kRowChunks = 8;  // Of 16 bytes.
constexpr int kStages = 4;

template <typename T>
constexpr int kChunkDepth = sizeof(uint4) / sizeof(T);
template <typename T>
constexpr int kStepDepth = kRowChunks* kChunkDepth<T>;

// Swizzled, so that one chunk of 8 rows covers all the banks.
template <int kRows>
struct Rows {
  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row % kRowChunks]; }

  uint4 chunks[kRows][kRowChunks];
};

template <int kTokens>
struct Stage {
  Rows<kTileRows> weights;
  Rows<kTokens> input;
};

struct Problem {
  MatrixProduct::Args args;
  SumParts parts;  // Unused if there is only one.
  std::int64_t part_depth;
  bool is_aligned;
};

// What remains of an operand, from this block's first row and this step's first term.
template <typename T>
struct Source {
  const T* data;
  std::int64_t row_stride;
  std::int64_t rows;
  std::int64_t depth;
};

// What lies outside the operand becomes zeros.
template <typename T, int kRows>
__device__ __forceinline__ void StartCopy(Rows<kRows>& to, const Source<T>& from) {
  const int chunk = static_cast<int>(threadIdx.x % kRowChunks);
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kRowChunks) {
    const int row = first + static_cast<int>(threadIdx.x / kRowChunks);
    if (row >= kRows) break;
    CpAsync16(SharedAddress(&to.at(row, chunk)),
              from.data + row * from.row_stride + chunk * kChunkDepth<T>,
              row < from.rows && chunk * kChunkDepth<T> < from.depth);
  }
}

// Inlined, its addresses would be kept in registers for the whole sum, and spill.
template <typename T, int kRows>
__device__ __noinline__ void CopyUnaligned(Rows<kRows>& to, const Source<T> from) {
  __builtin_assume(__isShared(&to));
  __builtin_assume(__isGlobal(from.data));
  constexpr int kPassRows = kThreads / kStepDepth<T>;
  const int term = static_cast<int>(threadIdx.x % kStepDepth<T>);
  const int first = static_cast<int>(threadIdx.x / kStepDepth<T>);
  const int rows = term < from.depth ? static_cast<int>(min(from.rows, std::int64_t{kRows})) : 0;
  const T* source = from.data + first * from.row_stride + term;
  T held[kRows / kPassRows] = {};
#pragma unroll
  for (int i = 0; i < kRows / kPassRows; ++i, source += kPassRows * from.row_stride) {
    if (first + i * kPassRows < rows) held[i] = *source;
  }
#pragma unroll
  for (int i = 0; i < kRows / kPassRows; ++i) {
    uint4& chunk = to.at(first + i * kPassRows, term / kChunkDepth<T>);
    reinterpret_cast<T*>(&chunk)[term % kChunkDepth<T>] = held[i];
  }
}

template <typename T, int kTokens>
class WarpSums {
 public:
  // Each stage has sums of its own, which keeps them far below `kLongestTruncatedSum`.
  __device__ __forceinline__ void Add(Stage<kTokens>& stage) {
    float of_stage[kCount] = {};
    if constexpr (std::is_same_v<T, float>) {
      MultiplyFloats(stage, of_stage);
    } else {
      MultiplyOnTensorCores(stage, of_stage);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums_[i] += of_stage[i];
  }

  // Calls `visit(token, row, sum)` for each of this thread's sums.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(TokenOf(i), RowOf(i), sums_[i]);
  }

 private:
  // Eight sums to an octet of tokens: four rows, 8 apart, by two neighbouring tokens.
  static constexpr int kOctets = kTokens / 16;
  static constexpr int kCount = 8 * kOctets;

  __device__ int RowOf(int i) const { return first_row_ + i / 2 % 4 * 8 + lane_ / 4; }
  __device__ int TokenOf(int i) const { return first_token_ + i / 8 * 8 + lane_ % 4 * 2 + i % 2; }

  __device__ __forceinline__ void MultiplyOnTensorCores(Stage<kTokens>& stage,
                                                        float (&sums)[kCount]) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 4) {
      uint32_t weights[2][2][4];  // By 16 rows and 16 terms.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row_ + i / 2 * 16 + lane_ % 16;
        LdMatrix(weights[i / 2][i % 2],
                 SharedAddress(&stage.weights.at(row, chunk + i % 2 * 2 + lane_ / 16)));
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        uint32_t x[4];
        const int token = first_token_ + 8 * octet + lane_ % 8;
        LdMatrix(x, SharedAddress(&stage.input.at(token, chunk + lane_ / 8)));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Mma<T>(sums + 8 * octet + i % 2 * 4, weights[i % 2][i / 2], x[i / 2 * 2],
                 x[i / 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void MultiplyFloats(Stage<kTokens>& stage,
                                                 float (&sums)[kCount]) const {
#pragma unroll 2
    for (int chunk = 0; chunk < kRowChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto w = BitCast<float4>(stage.weights.at(RowOf(i), chunk));
        const auto x = BitCast<float4>(stage.input.at(TokenOf(i), chunk));
        sums[i] = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sums[i]))));
      }
    }
  }

  const int lane_ = static_cast<int>(threadIdx.x % 32);
  const int first_row_ = static_cast<int>(threadIdx.x / 32 % 4 * 32);
  const int first_token_ = static_cast<int>(threadIdx.x / 128 * (kTokens / 2));
  float sums_[kCount] = {};
};

template <typename T, int kTokens>
__global__ void __launch_bounds__(kThreads, 2) SplitProductKernel(const Problem problem) {
  const MatrixProduct::Args& args = problem.args;
  auto* const ring = DynamicSharedMemory<Stage<kTokens>>();
  const std::int64_t first_row = std::int64_t{blockIdx.x} * kTileRows;
  const std::int64_t first_term = blockIdx.y * problem.part_depth;
  const std::int64_t depth = min(problem.part_depth, args.k - first_term);
  Source<T> weights{args.b.At<const T>(0, first_term, first_row), args.b.column_stride,
                    args.n - first_row, depth};
  Source<T> input{args.a.At<const T>(0, 0, first_term), args.a.row_stride, args.m, depth};
  for (int term = threadIdx.x % 2 * kStepDepth<T>; term < kStages * kStepDepth<T>;
       term += 2 * kStepDepth<T>) {
    const int row = static_cast<int>(threadIdx.x / 2);
    if (row < weights.rows && term < depth)
      Prefetch(weights.data + row * weights.row_stride + term);
  }
  WaitForPreviousKernel();

  WarpSums<T, kTokens> sums;
  const auto steps = static_cast<int>(CeilDiv<std::int64_t>(depth, kStepDepth<T>));
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    CpAsyncWait<kStages - 2>();
    __syncthreads();  // This step's stage has landed, and that of the one before is free.
    Stage<kTokens>& free = ring[(step + kStages - 1) % kStages];
    if (weights.depth <= 0) {
      AllowNextKernel();
    } else if (problem.is_aligned) {
      StartCopy(free.weights, weights);
      StartCopy(free.input, input);
    } else {
      CopyUnaligned(free.weights, weights);
      CopyUnaligned(free.input, input);
    }
    CpAsyncCommit();
    weights.data += kStepDepth<T>, weights.depth -= kStepDepth<T>;
    input.data += kStepDepth<T>, input.depth -= kStepDepth<T>;
    if (step >= 0) sums.Add(ring[step % kStages]);
  }

  sums.ForEach([&](int token, int row, float sum) {
    if (token >= args.m || row >= weights.rows) return;
    if (problem.parts.count == 1) return StoreSum<T>(args, 0, token, first_row + row, sum);
    problem.parts.first.At<float>(0, token, first_row + row)[blockIdx.y * problem.parts.stride] =
        sum;
  });
}

template <typename T, int kTokens = 16>
void LaunchParts(const Context& context, const MatrixProduct::Args& args) {
  if constexpr (kTokens < kFewRows) {
    if (args.m > kTokens) return LaunchParts<T, 2 * kTokens>(context, args);
  }
  // From a sweep on an H100. Shorter parts take longer to add than they save.
  constexpr std::int64_t kLeastSteps = std::is_same_v<T, float> ? 2 : 4, kBlocksPerSm = 2;
  const auto tiles = CeilDiv<std::int64_t>(args.n, kTileRows);
  const auto steps = CeilDiv<std::int64_t>(args.k, kStepDepth<T>);
  const std::int64_t most_parts =
      std::max<std::int64_t>(kBlocksPerSm * FactsOf(context).multiprocessors / tiles, 1);
  const std::int64_t part_steps = std::max(CeilDiv(steps, most_parts), kLeastSteps);
  const auto count = static_cast<int>(CeilDiv(steps, part_steps));

  const std::int64_t row_stride = RoundUp<std::int64_t>(args.n, 8), stride = args.m * row_stride;
  const Scratch scratch(context, count == 1 ? 0 : count * stride * sizeof(float));
  const SumParts parts{{scratch.data(), 0, row_stride, 1}, count, stride};
  Launch(context, SplitProductKernel<T, kTokens>,
         {dim3(static_cast<unsigned>(tiles), count), kThreads, kStages * sizeof(Stage<kTokens>)},
         {args, parts, part_steps * kStepDepth<T>, IsVectorLinear(args)});
  if (count > 1) FinishSums<T, float, 1>(context, args, 1, parts);
}

bool SplitProduct(const Context& context, const MatrixProduct::Args& args) {
  if (!HasFewRows(args) || args.m <= kDotRows || std::max(args.n, args.k) > INT32_MAX) {
    return false;
  }
  DispatchFloat(args.dtype, [&](auto zero) { LaunchParts<decltype(zero)>(context, args); });
  return true;
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, SplitProduct, Level::kSm80, Features());

}  // namespace
}  // namespace infini::ops::gpu
