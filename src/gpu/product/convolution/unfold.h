#pragma once

// Copies between windows and a row-major matrix of them in scratch memory, whose rows are whole
// aligned vectors.

#include "core/context.h"
#include "primitives/product/convolution/windows.h"

namespace infini::ops::gpu {

// Zeros stand for the padding, and fill each row of `matrix` up to the next.
void Unfold(const Context& context, DataType dtype, const Windows& windows, RowRange rows,
            const MatrixView& matrix);

// The reverse, for windows of one tap that is never padding.
void Fold(const Context& context, DataType dtype, const Windows& windows, RowRange rows,
          const MatrixView& matrix);

}  // namespace infini::ops::gpu
