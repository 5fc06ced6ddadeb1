#include "infini/ops/embedding.h"

#include "core/ranked_view.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/scratch.h"
#include "gpu/base/vector.cuh"
#include "primitives/elementwise/limit_row_norms.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::gpu {
namespace {

// The ids of a call, at any rank, and where each one's row of another tensor starts.
struct Tokens {
  Tokens(const Context& context, const Tensor& weight, const Tensor& indices, const Tensor& rows)
      : guard(context, "indices"),
        ids(Tensor(indices.address(), {1}, indices.dtype())),
        vocabulary(Dim(weight, 0)),
        space({&indices, &rows}, indices.ndim()) {}

  // -1 if it is out of range.
  __device__ __forceinline__ std::int64_t CheckedId(const Offsets<2>& offsets) const {
    const std::int64_t id = ids(offsets[0]);
    return guard.Check(id, vocabulary) ? id : -1;
  }

  IndexGuard guard;
  IndexView<1> ids;  // By offset.
  std::int64_t vocabulary;
  StridedSpace<2> space;
};

// A thread copies two vectors of one token's row, one from each half. `T` is any type of the
// elements' size.
template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    GatherKernel(const RankedView<const T, 2> weight, T* out, const std::int64_t out_stride,
                 const std::int64_t width, const Divisor pairs, const Tokens tokens) {
  ForEachPlannedItem(tokens.space.count * pairs.value(), [&](std::int64_t token) {
    const std::int64_t first = pairs.Split(token) * kSize;
    const Offsets<2> offsets = tokens.space[token];
    Prefetch(tokens.ids.AddressOf(offsets[0]));
    return [&, first, offsets] {
      const std::int64_t id = tokens.CheckedId(offsets);
      const std::int64_t second = first + pairs.value() * kSize;
      Vector<T, kSize> values[2] = {};
      if (id >= 0) values[0] = Vector<T, kSize>::Load(weight.At(id, first));
      if (id >= 0 && second < width) values[1] = Vector<T, kSize>::Load(weight.At(id, second));
      values[0].Store(out + offsets[1] + first * out_stride);
      if (second < width) values[1].Store(out + offsets[1] + second * out_stride);
    };
  });
}

template <typename T, int kSize>
void LaunchGather(const Context& context, const Embedding::Args& args) {
  const Tokens tokens(context, args.weight, args.indices, args.out);
  const std::int64_t width = Dim(args.weight, 1);
  const Divisor pairs(CeilDiv<std::int64_t>(width / kSize, 2));
  Launch(context, GatherKernel<T, kSize>, ShapeForItems(tokens.space.count * pairs.value()),
         RankedView<const T, 2>(args.weight), DataAs<T>(args.out), args.out.stride(-1), width,
         pairs, tokens);
}

bool GatherRows(const Context& context, const Embedding::Args& args) {
  const bool has_vectors = args.weight.size(1) * args.weight.element_size() % kVectorBytes == 0 &&
                           HasAlignedRows(args.weight, kVectorBytes) &&
                           HasAlignedRows(args.out, kVectorBytes);
  DispatchFloat(args.weight.dtype(), [&](auto zero) {
    using T = Word<sizeof(zero)>;
    if (has_vectors) return LaunchGather<T, kVectorSize<T>>(context, args);
    LaunchGather<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Embedding, GatherRows, Level::kPortable, Features(kFloats, kIndexTypes));

// Of the tokens that name a row, whichever writes last owns it. Other entries are never read, so
// `owners` needs no clearing.
__global__ void __launch_bounds__(kItemThreads)
    ElectOwnersKernel(std::int64_t* owners, const Tokens tokens) {
  ForEachItem(tokens.space.count, [&](std::int64_t token) {
    const std::int64_t id = tokens.CheckedId(tokens.space[token]);
    if (id >= 0) owners[id] = token;
  });
}

constexpr int kNormThreads = 128;

// A block takes one token at a time, and scales its row if it is the owner.
template <typename T>
__global__ void __launch_bounds__(kNormThreads)
    LimitNormsKernel(const RankedView<T, 2> weight, const std::int64_t width,
                     const LimitRowNorms::Limit limit, const std::int64_t* owners,
                     const Tokens tokens) {
  __shared__ double totals[kNormThreads];
  WaitForPreviousKernel();
  for (std::int64_t token = blockIdx.x; token < tokens.space.count; token += gridDim.x) {
    const std::int64_t id = tokens.CheckedId(tokens.space[token]);
    if (id < 0 || owners[id] != token) continue;
    double total = limit.Identity();
#pragma unroll 1
    for (std::int64_t i = threadIdx.x; i < width; i += kNormThreads) {
      total = limit.Combine(total, limit.Term(ToFloat(*weight.At(id, i))));
    }
    for (unsigned half = kNormThreads / 2; half > 0; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = total;
      __syncthreads();
      if (threadIdx.x < half) total = limit.Combine(total, totals[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) totals[0] = limit.Finish(total);
    __syncthreads();
    const auto factor = static_cast<float>(totals[0]);
    if (factor == 1) continue;
    for (std::int64_t i = threadIdx.x; i < width; i += kNormThreads) {
      *weight.At(id, i) = FromFloat<T>(ToFloat(*weight.At(id, i)) * factor);
    }
  }
}

bool LimitOwnedRows(const Context& context, const LimitRowNorms::Args& args) {
  const Tokens tokens(context, args.weight, args.indices, args.indices);
  const Scratch scratch(context, args.weight.size(0) * sizeof(std::int64_t));
  auto* const owners = scratch.data<std::int64_t>();
  Launch(context, ElectOwnersKernel, ShapeForItems(tokens.space.count), owners, tokens);
  DispatchFloat(args.weight.dtype(), [&](auto zero) {
    using T = decltype(zero);
    Launch(context, LimitNormsKernel<T>, {GridFor(tokens.space.count), kNormThreads},
           RankedView<T, 2>(args.weight), Dim(args.weight, 1), args.limit, owners, tokens);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(LimitRowNorms, LimitOwnedRows, Level::kPortable,
                      Features(kFloats, kIndexTypes));

}  // namespace
}  // namespace infini::ops::gpu
