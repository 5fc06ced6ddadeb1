// A block unfolds a tile of up to `kTileRows` windows by `kTileVectors` vectors. It first works
// out, once, where each of their corners and taps is. A thread then gathers one vector of several
// rows, so that an element costs it an addition and a load.

#include "gpu/product/convolution/unfold.h"

#include <algorithm>
#include <cstdint>

#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kTileVectors = 16;
constexpr int kRowsAtOnce = kItemThreads / kTileVectors;
constexpr int kTileRows = 4 * kRowsAtOnce;

// The vectors in the 32 bytes that memory moves at once.
constexpr int kSectorVectors = 2;

// `Windows::CornerOfRow`, without its divisions.
struct CornerFinder {
  explicit CornerFinder(const Windows& windows)
      : z(windows.z.count), y(windows.y.count), x(windows.x.count) {}

  __device__ __forceinline__ WindowPoint operator()(const Windows& windows, int64_t row) const {
    const int64_t at_x = x.Split(row), at_y = y.Split(row), at_z = z.Split(row);
    return windows.Corner(row, at_z, at_y, at_x);
  }

  Divisor z, y, x;
};

// The same for `Windows::TapOfColumn`.
struct TapFinder {
  explicit TapFinder(const Windows& windows)
      : z(windows.z.taps),
        y(windows.y.taps),
        x(windows.x.taps),
        inner_channels(windows.is_channels_last ? windows.channels : 1) {}

  __device__ __forceinline__ WindowPoint operator()(const Windows& windows, int64_t column) const {
    const int64_t inner_channel = inner_channels.Split(column);
    const int64_t at_x = x.Split(column), at_y = y.Split(column), at_z = z.Split(column);
    return windows.Tap(inner_channel + column, at_z, at_y, at_x);  // One of the two is 0.
  }

  Divisor z, y, x, inner_channels;
};

struct UnfoldProblem {
  Windows windows;
  RowRange rows;
  MatrixView matrix;
  CornerFinder corner_of;
  TapFinder tap_of;
  int64_t columns;       // Without the zeros that fill a row.
  WindowPoint last_tap;  // Of a window.
  Divisor tiles_across, tiles_down;
  int64_t tiles;
  int tile_rows;
  // Neighbouring threads take neighbouring vectors of a row up to this many, and then the next row.
  int threads_across;
};

// With `kHasWholeVectors`, each vector of the matrix is an aligned one of the tensor, or padding.
template <typename T, bool kHasWholeVectors>
__global__ void __launch_bounds__(kItemThreads) UnfoldKernel(const UnfoldProblem p) {
  constexpr int kSize = kVectorSize<T>, kTileColumns = kTileVectors * kSize;
  static_assert(kTileColumns + kTileRows <= kItemThreads);
  using Vec = Vector<T, kSize>;
  __shared__ WindowPoint taps[kSize][kTileVectors], corners[kTileRows];
  const int thread = static_cast<int>(threadIdx.x);
  const int own_row = thread / p.threads_across % kRowsAtOnce;
  const int own_vector =
      thread / (p.threads_across * kRowsAtOnce) * p.threads_across + thread % p.threads_across;

  AllowNextKernel();
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    int64_t group = tile;
    const int64_t first_column = p.tiles_across.Split(group) * kTileColumns;
    const int64_t first_row = p.tiles_down.Split(group) * p.tile_rows;
    if (thread < kTileColumns) {
      taps[thread % kSize][thread / kSize] = p.tap_of(p.windows, first_column + thread);
    } else if (const int row = thread - kTileColumns; row < p.tile_rows) {
      corners[row] = p.corner_of(p.windows, p.rows.first + first_row + row);
    }
    __syncthreads();
    WaitForPreviousKernel();

    const T* const elements =
        static_cast<const T*>(p.windows.data) + group * p.windows.group_stride;
    const int64_t column = first_column + own_vector * kSize;
    const auto gather = [&](const WindowPoint& corner) {
      if constexpr (kHasWholeVectors) {
        const WindowPoint at = corner + taps[0][own_vector];
        return column < p.columns && p.windows.Contains(at) ? Vec::Load(elements + at.offset)
                                                            : Vec{};
      } else {
        if (column + kSize <= p.columns && p.windows.Contains(corner) &&
            p.windows.Contains(corner + p.last_tap)) {
          return Vec::Generate(
              [&](int i) { return elements[corner.offset + taps[i][own_vector].offset]; });
        }
        return Vec::Generate([&](int i) {
          const WindowPoint at = corner + taps[i][own_vector];
          return column + i < p.columns && p.windows.Contains(at) ? elements[at.offset] : T{};
        });
      }
    };
    const auto is_owned = [&](int row) {
      return row < p.tile_rows && first_row + row < p.rows.count && column < p.matrix.row_stride;
    };
    Vec vectors[kTileRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kTileRows / kRowsAtOnce; ++i) {
      const int row = own_row + i * kRowsAtOnce;
      vectors[i] = is_owned(row) ? gather(corners[row]) : Vec{};
    }
#pragma unroll
    for (int i = 0; i < kTileRows / kRowsAtOnce; ++i) {
      const int row = own_row + i * kRowsAtOnce;
      if (is_owned(row)) vectors[i].Store(p.matrix.At<T>(group, first_row + row, column));
    }
    __syncthreads();
  }
}

// A thread reads a sector of one row and scatters it. Its neighbours have the next rows, which are
// the next elements where channels come first.
template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    FoldKernel(const Windows windows, const CornerFinder corner_of, const int64_t first_row,
               const MatrixView matrix, const Divisor rows, const Divisor sectors,
               const int64_t items) {
  constexpr int kSize = kVectorSize<T>;
  using Vec = Vector<T, kSize>;
  ForEachItem(items, [&](int64_t item) {
    int64_t group = item;
    const int64_t row = rows.Split(group);
    const int64_t first = sectors.Split(group) * kSectorVectors * kSize;
    const T* const from = matrix.At<const T>(group, row, first);
    T* const to = static_cast<T*>(windows.data) + group * windows.group_stride +
                  corner_of(windows, first_row + row).offset + first * windows.channel_stride;
    if (first + kSectorVectors * kSize > windows.channels) {
      for (int i = 0; first + i < windows.channels; ++i) {
        to[i * windows.channel_stride] = from[i];
      }
      return;
    }
    const Vec sector[kSectorVectors] = {Vec::Load(from), Vec::Load(from + kSize)};
#pragma unroll
    for (int i = 0; i < kSectorVectors * kSize; ++i) {
      to[i * windows.channel_stride] = sector[i / kSize][i % kSize];
    }
  });
}

bool HasWholeVectors(const Windows& windows, int64_t element_bytes) {
  const auto sizes =
      static_cast<std::uintptr_t>(windows.channels | windows.group_stride | windows.image_stride |
                                  windows.z.stride | windows.y.stride | windows.x.stride);
  return windows.is_channels_last && windows.channel_stride == 1 &&
         (reinterpret_cast<std::uintptr_t>(windows.data) | sizes * element_bytes) % kVectorBytes ==
             0;
}

// A thread's rows wait for memory one after the other, so a small matrix is spread more thinly.
int ChooseTileRows(const Context& context, int64_t rows_of_all_tiles) {
  constexpr int kResidentBlocks = 4;
  const int64_t blocks = kResidentBlocks * FactsOf(context).multiprocessors;
  const int64_t rows = RoundUp<int64_t>(CeilDiv(rows_of_all_tiles, blocks), kRowsAtOnce);
  return static_cast<int>(std::min<int64_t>(rows, kTileRows));
}

}  // namespace

void Unfold(const Context& context, DataType dtype, const Windows& windows, RowRange rows,
            const MatrixView& matrix) {
  DispatchFloat(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto across = CeilDiv<int64_t>(matrix.row_stride, kTileVectors * kVectorSize<T>);
    const int tile_rows = ChooseTileRows(context, windows.groups * across * rows.count);
    const auto down = CeilDiv<int64_t>(rows.count, tile_rows);
    // A warp reads along the windows where those lie side by side, and else along the taps.
    const bool reads_down = !windows.is_channels_last && windows.x.count > 1;
    const UnfoldProblem problem{windows,
                                rows,
                                matrix,
                                CornerFinder(windows),
                                TapFinder(windows),
                                windows.Columns(),
                                windows.TapOfColumn(windows.Columns() - 1),
                                Divisor(across),
                                Divisor(down),
                                windows.groups * down * across,
                                tile_rows,
                                reads_down ? kSectorVectors : kTileVectors};
    Launch(context,
           HasWholeVectors(windows, sizeof(T)) ? UnfoldKernel<T, true> : UnfoldKernel<T, false>,
           {GridFor(problem.tiles), kItemThreads}, problem);
  });
}

void Fold(const Context& context, DataType dtype, const Windows& windows, RowRange rows,
          const MatrixView& matrix) {
  DispatchFloat(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto sectors = CeilDiv<int64_t>(windows.channels, kSectorVectors * kVectorSize<T>);
    const int64_t items = windows.groups * sectors * rows.count;
    Launch(context, FoldKernel<T>, ShapeForItems(items), windows, CornerFinder(windows), rows.first,
           matrix, Divisor(rows.count), Divisor(sectors), items);
  });
}

}  // namespace infini::ops::gpu
