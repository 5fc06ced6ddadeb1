// Packs and decodes weights a row at a time, in any layout.

#include "primitives/product/packed_weights.h"

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::baseline {
namespace {

bool RepackByRow(const Context& /*context*/, const RepackWeights::Args& args) {
  const PackedFormat& format = args.packed.format;
  const int blocks = args.BlocksPerRow();
  ParallelFor(args.packed.count * format.n, GrainFor(format.k), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int block = 0; block < blocks; ++block) {
        args.PackBlock(row / format.n, static_cast<int>(row % format.n), block);
      }
    }
  });
  return true;
}

template <typename T>
void DecodeRow(const PackedMatrices& packed, int64_t row, T* out, int64_t stride) {
  const PackedFormat& format = packed.format;
  const std::uint8_t* const matrix = packed[row / format.n];
  for (int64_t column = 0; column < format.k; column += DecodeRows::kRun) {
    float weights[DecodeRows::kRun];
    DecodeWeights(format, matrix, row % format.n, column, weights);
    for (int i = 0; i < DecodeRows::kRun; ++i)
      out[(column + i) * stride] = FromFloat<T>(weights[i]);
  }
}

bool DecodeByRow(const Context& /*context*/, const DecodeRows::Args& args) {
  const StridedSpace<2> rows = args.Rows();
  const auto row_at = [&](int64_t position) {
    if (args.indices == nullptr) return position;
    return LoadIndex(args.indices->data(), args.indices->dtype(),
                     rows[position][DecodeRows::kIndices]);
  };
  RequireOwnTags(args.packed);
  for (int64_t position = 0; args.indices != nullptr && position < rows.count; ++position) {
    RequireIndex("indices", row_at(position), args.packed.format.n);
  }
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    ParallelFor(rows.count, GrainFor(args.packed.format.k), [&](int64_t begin, int64_t end) {
      for (int64_t position = begin; position < end; ++position) {
        DecodeRow(args.packed, row_at(position),
                  DataAs<decltype(zero)>(args.out) + rows[position][DecodeRows::kOut],
                  args.out.stride(-1));
      }
    });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(RepackWeights, RepackByRow, kVisitedLayouts);
INFINI_OPS_CPU_KERNEL(DecodeRows, DecodeByRow, Features(kVisitedLayouts, kFloats));

}  // namespace
}  // namespace infini::ops::cpu::baseline
