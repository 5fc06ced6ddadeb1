// Packs and decodes weights in any layout. A thread owns one block of a row to pack, or one run of
// a row to decode.

#include "primitives/product/packed_weights.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"

namespace infini::ops::gpu {
namespace {

__global__ void RepackKernel(const RepackWeights::Args args, std::int64_t items,
                             Divisor blocks_per_row, Divisor rows) {
  ForEachItem(items, [&](std::int64_t item) {
    const auto block = static_cast<int>(blocks_per_row.Split(item));
    const auto row = static_cast<int>(rows.Split(item));
    args.PackBlock(/*expert=*/item, row, block);
  });
}

bool RepackByBlock(const Context& context, const RepackWeights::Args& args) {
  const std::int64_t rows = args.packed.format.n, blocks_per_row = args.BlocksPerRow();
  const std::int64_t items = args.packed.count * rows * blocks_per_row;
  Launch(context, RepackKernel, ShapeForItems(items), args, items, Divisor(blocks_per_row),
         Divisor(rows));
  return true;
}

struct Decoding {
  PackedMatrices packed;
  StridedSpace<2> rows;
  const void* indices;
  DataType index_dtype;
  void* out;
  std::int64_t out_stride;
  Divisor runs_per_row;
  IndexGuard index_guard;
  IndexGuard tag_guard;

  // Leaves `weights` alone if the row is out of range, or under a foreign tag.
  __device__ void Decode(std::int64_t position, std::int64_t index_offset, std::int64_t column,
                         float (&weights)[DecodeRows::kRun]) const {
    const PackedFormat& format = packed.format;
    std::int64_t expert = position / format.n, row = position % format.n;
    if (indices != nullptr) {
      expert = 0;
      row = LoadIndex(indices, index_dtype, index_offset);
      if (!index_guard.Check(row, format.n)) return;
    }
    if (!format.IsTagOf(packed[expert])) return tag_guard.Report(expert, kForeignTag);
    DecodeWeights(format, packed[expert], row, column, weights);
  }
};

template <typename T>
__global__ void DecodeKernel(const Decoding decoding, std::int64_t items) {
  ForEachItem(items, [&](std::int64_t item) {
    const std::int64_t column = decoding.runs_per_row.Split(item) * DecodeRows::kRun;
    const Offsets<2> offsets = decoding.rows[item];
    float weights[DecodeRows::kRun] = {};
    decoding.Decode(item, offsets[DecodeRows::kIndices], column, weights);
    T* const out = static_cast<T*>(decoding.out) + offsets[DecodeRows::kOut];
#pragma unroll
    for (int i = 0; i < DecodeRows::kRun; ++i) {
      out[(column + i) * decoding.out_stride] = FromFloat<T>(weights[i]);
    }
  });
}

bool DecodeByRun(const Context& context, const DecodeRows::Args& args) {
  const bool has_indices = args.indices != nullptr;
  const Decoding decoding{args.packed,
                          args.Rows(),
                          has_indices ? args.indices->data() : nullptr,
                          has_indices ? args.indices->dtype() : DataType::kInt32,
                          args.out.data(),
                          args.out.stride(-1),
                          Divisor(args.packed.format.k / DecodeRows::kRun),
                          IndexGuard(context, "indices"),
                          IndexGuard(context, "packed")};
  const std::int64_t items = decoding.rows.count * decoding.runs_per_row.value();
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    Launch(context, DecodeKernel<decltype(zero)>, ShapeForItems(items), decoding, items);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RepackWeights, RepackByBlock, Level::kPortable, kVisitedLayouts);
INFINI_OPS_GPU_KERNEL(DecodeRows, DecodeByRun, Level::kPortable,
                      Features(kVisitedLayouts, kFloats));

}  // namespace
}  // namespace infini::ops::gpu
