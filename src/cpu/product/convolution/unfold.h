#pragma once

// Copies between windows and a matrix of them in scratch memory.

#include "primitives/product/convolution/windows.h"

namespace infini::ops::cpu {

// How a matrix of `rows` windows for each group should lie, so that it is copied in long runs. It
// has `groups * group_stride` elements, and no `data` yet.
MatrixView LayoutFor(const Windows& windows, int64_t rows);

// Into a matrix of that layout, with zeros for the padding.
void Unfold(DataType dtype, const Windows& windows, RowRange rows, const MatrixView& matrix);

// The reverse, for windows that neither overlap nor reach into padding.
void Fold(DataType dtype, const Windows& windows, RowRange rows, const MatrixView& matrix);

}  // namespace infini::ops::cpu
