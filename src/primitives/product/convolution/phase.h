#pragma once

// A convolution as products of windows and filters.

#include <algorithm>
#include <cstdint>

#include "primitives/product/convolution/windows.h"
#include "primitives/product/product.h"

namespace infini::ops {

// `out = input @ weight.T + bias` for each group, of the matrices that the windows make.
//
// An ordinary convolution is one phase. In a transposed one, outputs that are a `stride` apart meet
// the same taps of the weight. Each such set is a phase, so that no work goes into the zeros
// between the inputs. Some sets may meet no tap at all.
struct Phase {
  DataType dtype;
  Windows input;
  Windows weight;
  Windows out;
  MatrixView bias;  // One row, or null.

  int64_t Groups() const { return out.groups; }
  int64_t Rows() const { return out.Rows(); }
  int64_t Filters() const { return out.channels; }
  int64_t Depth() const { return input.Columns(); }

  // The product for `rows` rows, of matrices that hold them. `depth` counts any zeros that pad the
  // rows of both `windows` and `filters`.
  Product::Args ProductOf(const MatrixView& windows, const MatrixView& filters,
                          const MatrixView& results, int64_t rows, int64_t depth) const;

  // The size of chunks that have about `most` rows or fewer: a multiple of 8, or all rows.
  int64_t RowsPerChunk(int64_t most) const;

  // Calls `body(range)` for chunks that cover all rows. The last reaches back into the one before
  // it, so that all are of one size, and their products need the same scratch memory.
  template <typename Body>
  void ForEachChunk(int64_t size, const Body& body) const {
    for (int64_t first = 0; first < Rows(); first += size) {
      body(RowRange{std::min(first, Rows() - size), size});
    }
  }

  // `matrix` from its row `first` on.
  MatrixView From(MatrixView matrix, int64_t first) const {
    matrix.data = Advanced(matrix.data, first * matrix.row_stride, dtype);
    return matrix;
  }
};

int64_t CountPhases(const Convolve::Args& args);
Phase PhaseOf(const Convolve::Args& args, int64_t index);

template <typename Body>
void ForEachPhase(const Convolve::Args& args, const Body& body) {
  for (int64_t index = 0, count = CountPhases(args); index < count; ++index) {
    body(PhaseOf(args, index));
  }
}

}  // namespace infini::ops
