#pragma once

// From the warps' sums to `out`. They go through shared memory, which transposes them, brings the
// parts of each sum together, and puts a gate beside its up.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

// Stores a warp's sums for one pass, which begins at `first_token`. `buffer` is
// `[depth_warps, pass_tokens, sum_stride]`.
template <int kStrips, int kCount>
__device__ __forceinline__ void StageSums(const Plan& plan, WarpPlace warp,
                                          const float (&sums)[kStrips][kCount], int first_token,
                                          float* buffer) {
  const int stride = plan.sum_stride();
  buffer += (warp.depth * plan.pass_tokens + AccumulatorColumn(0)) * stride +
            warp.row * kStrips * kTileRows + AccumulatorRow(0);
#pragma unroll
  for (int first = 0; first < kCount; first += 4) {
    const int token = AccumulatorColumnStep(first) - first_token;
    if (kCount > 4 && static_cast<unsigned>(token) >= plan.pass_tokens) continue;
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      buffer[i % 2 * stride + i / 4 * kTileRows + AccumulatorRowStep(i)] =
          sums[i / 4][first + i % 4];
    }
    buffer += 8 * stride;
  }
}

// Four neighbouring sums from each half of a panel.
struct QuadPair {
  // Adds `count` parts, in order, which lie `stride` floats apart.
  template <int kUnroll>
  __device__ __forceinline__ void Add(const float* parts, int half, int count, int stride) {
#pragma unroll(kUnroll)
    do {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 part = *reinterpret_cast<const float4*>(parts + i * half);
        of[i][0] += part.x, of[i][1] += part.y, of[i][2] += part.z, of[i][3] += part.w;
      }
      parts += stride;
    } while (--count > 0);
  }

  alignas(float4) float of[2][4] = {};
};

// What turns the sum of each row of a panel into its output. It is in shared memory.
template <typename T>
struct RowTerms {
  // All `threads` call it after `WaitForPreviousKernel`, and a barrier must follow.
  __device__ __forceinline__ void Load(const Problem& problem, const Work& work, int threads) {
    const Product::Args& args = problem.args;
    const int half = work.OutStrips() * kTileRows, columns = problem.divided_rows;
#pragma unroll 1
    for (int i = threadIdx.x; i < problem.plan.strips * kTileRows; i += threads) {
      const int column = min(work.first_column + (i < half ? i : i - half), columns - 1);
      const int row = i < half ? column : columns + column;
      float scale = 1, bias = 0;
      if (!work.tokens.is_padding) {
        if (problem.has_row_scales) scale = work.RowScales()[row];
        if (const MatrixView& addend = args.epilogue.addend; addend.data != nullptr) {
          bias = args.epilogue.has_float32_addend
                     ? *addend.At<const float>(work.tokens.group, 0, row)
                     : ToFloat(*addend.At<const T>(work.tokens.group, 0, row));
        }
      }
      if (i == 0) has_weights = problem.guard.HasWeights(args, work.tokens);
      scales[i] = scale;
      biases[i] = bias;
    }
  }

  alignas(float4) float scales[kMaxStrips * kTileRows];
  alignas(float4) float biases[kMaxStrips * kTileRows];
  bool has_weights;  // If not, the sums count as zeros.
};

// A thread's share of a panel's output: a `QuadPair` of every so many tokens. With a gate, the two
// quads make one. If that is interleaved, they are neighbours.
template <typename T>
class OutputColumns {
 public:
  __device__ __forceinline__ OutputColumns(const Problem& problem, const Work& work, int thread,
                                           int threads)
      : problem_(problem), token_(problem.plan.token_threads.Quotient(thread)) {
    const SmallDivisor& token_threads = problem.plan.token_threads;
    token_step_ = token_threads.Quotient(threads);
    if (token_ >= min(token_step_, static_cast<int>(work.tokens.rows))) {
      token_ = INT32_MAX;
      return;
    }
    const int shift = IsInterleaved() ? 1 : 0;
    row_ = (thread - token_ * token_threads.value) * 4 << shift;
    const int column = work.first_column + row_;
    columns_left_ = min(problem.divided_rows - column, work.strips * kTileRows - row_) >> shift;
    out_ = problem.args.out.At<T>(0, work.tokens.first_row + token_, column >> shift);
  }

  // `deficit` is the decoder's.
  __device__ __forceinline__ void Take(const RowTerms<T>& terms, float deficit) {
    if (token_ == INT32_MAX) return;
    has_weights_ = terms.has_weights;
    scales_.Add<1>(terms.scales + row_, HalfRows(), 1, 0);
    biases_.Add<1>(terms.biases + row_, HalfRows(), 1, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) scales_.of[i / 4][i % 4] *= deficit;
  }

  // Writes this thread's tokens up to `end`, from where it left off. `total(token, row, half)` is a
  // `QuadPair`, with `row` counted within the panel.
  template <typename Total>
  __device__ __forceinline__ void Store(int end, const Total& total) {
    const Product::Args& args = problem_.args;
    const int half = HalfRows();
    const std::int64_t step = token_step_ * args.out.row_stride;
#pragma unroll 1
    for (; token_ < end; token_ += token_step_, out_ += step) {
      const QuadPair sums = total(token_, row_, half);
      const auto finish = [&](int quad) {
        return Quad::Generate([&](int i) {
          const float bias = biases_.of[quad][i];
          return has_weights_ ? fmaf(sums.of[quad][i], scales_.of[quad][i], bias) : bias;
        });
      };
      const Quad first = finish(0), second = finish(1);
      if (args.epilogue.is_gated) {
        Write(0, Gated(first, second));
      } else {
        Write(0, first);
        Write(half, second);
      }
    }
  }

 private:
  using Quad = Vector<T, 4>;

  __device__ __forceinline__ bool IsInterleaved() const {
    return problem_.args.epilogue.gate.is_interleaved;
  }

  // From a pair's first quad to its second.
  __device__ __forceinline__ int HalfRows() const {
    return IsInterleaved() ? 4 : problem_.plan.strips * kTileRows / 2;
  }

  __device__ __forceinline__ Quad Gated(Quad gates, Quad ups) const {
    if (IsInterleaved()) {
      const auto every_other = [&](int selector) {
        return Quad{{__byte_perm(gates.word.x, gates.word.y, selector),
                     __byte_perm(ups.word.x, ups.word.y, selector)}};
      };
      const Quad even = every_other(0x5410);
      ups = every_other(0x7632);
      gates = even;
    }
    const Gate& gate = problem_.args.epilogue.gate;
    const auto apply = [&](auto activation) {
      return Quad::Generate([&](int i) {
        return ApplyGate<decltype(activation)::value, T>(gate, ToFloat(gates[i]), ToFloat(ups[i]));
      });
    };
    if (gate.activation == Activation::kSilu) return apply(ActivationConstant<Activation::kSilu>{});
    if (gate.activation == Activation::kGelu) return apply(ActivationConstant<Activation::kGelu>{});
    return gate.activation == Activation::kGeluTanh
               ? apply(ActivationConstant<Activation::kGeluTanh>{})
               : apply(ActivationConstant<Activation::kSiluClamp>{});
  }

  __device__ __forceinline__ void Write(int column, const Quad& quad) const {
    if (problem_.has_aligned_out) {
      if (column < columns_left_) quad.Store(out_ + column);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns_left_)
        out_[(column + i) * problem_.args.out.column_stride] = quad[i];
    }
  }

  const Problem& problem_;
  int token_;
  int token_step_;
  int row_;
  int columns_left_;
  T* out_;
  bool has_weights_;
  QuadPair scales_;
  QuadPair biases_;
};

}  // namespace infini::ops::gpu::packed
