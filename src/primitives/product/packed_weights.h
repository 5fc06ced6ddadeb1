#pragma once

// The primitives that write and read packed weights outside a product.

#include <cstdint>
#include <string_view>

#include "core/strided.h"
#include "infini/ops/tensor.h"
#include "primitives/product/formats/layouts.h"

namespace infini::ops {

// A packed matrix for each expert, or just one.
struct PackedMatrices {
  void* data = nullptr;
  int64_t count = 1;
  int64_t stride_bytes = 0;
  PackedFormat format;

  INFINI_OPS_HOST_DEVICE std::uint8_t* operator[](int64_t expert) const {
    return static_cast<std::uint8_t*>(data) + expert * stride_bytes;
  }
};

// From a checkpoint's tensors to the packed layout. It writes every byte of `packed`.
struct RepackWeights {
  static constexpr std::string_view kName = "repack_weights";

  struct Args {
    Checkpoint checkpoint;
    PackedMatrices packed;
    int64_t row_size = 0;

    int BlocksPerRow() const {
      int blocks = 0;
      VisitLayout(packed.format,
                  [&](const auto& layout) { blocks = packed.format.k / layout.kBlock; });
      return blocks;
    }

    // A row's first block also writes that row's share of the padding, and row 0 the tag.
    INFINI_OPS_HOST_DEVICE void PackBlock(int64_t expert, int row, int block) const {
      std::uint8_t* const matrix = packed[expert];
      const int64_t rows = packed.format.n;
      VisitLayout(packed.format, [&](const auto& layout) {
        layout.Pack(checkpoint, expert, row, block * layout.kBlock, matrix);
        if (block != 0) return;
        for (int64_t i = layout.Bytes() + row; i < rows * row_size; i += rows) matrix[i] = 0;
      });
      if (row != 0 || block != 0) return;
      auto* const header = reinterpret_cast<std::uint64_t*>(matrix);
      header[0] = packed.format.tag;
      header[1] = 0;
    }
  };
};

inline Features FeaturesOf(const RepackWeights::Args& args) {
  return Features(args.packed.format.layout);
}

// `out[..., :]` is a row of the weights, rounded to the dtype: the one that `indices` names, or
// else each row of each matrix in turn.
struct DecodeRows {
  static constexpr std::string_view kName = "decode_rows";

  // The weights that a kernel decodes at once.
  static constexpr int kRun = 8;

  // The tensors of `Args::Rows`.
  enum Operand : std::int8_t { kOut, kIndices };

  struct Args {
    PackedMatrices packed;
    const Tensor* indices;
    const Tensor& out;

    StridedSpace<2> Rows() const {
      return StridedSpace<2>::Rows({&out, indices != nullptr ? indices : &out});
    }
  };
};

inline Features FeaturesOf(const DecodeRows::Args& args) {
  return Features(args.packed.format.layout, args.out.dtype());
}

// Throws on the first matrix whose tag is not its format's. They must be in host memory.
void RequireOwnTags(const PackedMatrices& packed);

}  // namespace infini::ops
