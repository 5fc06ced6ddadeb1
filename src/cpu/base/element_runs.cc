#include "cpu/base/element_runs.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu/base/parallel.h"
#include "cpu/base/streaming_stores.h"

namespace infini::ops::cpu {
namespace {

// Threads split the elements at multiples of this, so that they seldom share a cache line.
constexpr std::int64_t kShareSize = 64;
// A shorter run would not repay the fence after its streaming stores.
constexpr std::int64_t kLeastStreamedRun = 1024;
// The lines of a transposed input that one tile reads stay in the nearest caches.
constexpr std::int64_t kTileRows = 256, kTileColumns = 64;

template <std::size_t kBytes>
void CopyStrided(char* target, std::int64_t target_stride, const char* source,
                 std::int64_t source_stride, std::int64_t size) {
  constexpr auto kStep = static_cast<std::int64_t>(kBytes);
  if (source_stride == 0 && target_stride == 1) {
    char element[kBytes];
    std::memcpy(element, source, kBytes);
    // Whole cache lines at a time, which the compiler turns into vector stores.
    constexpr std::int64_t kPerLine = 64 / kStep;
    char line[kPerLine * kStep];
    for (std::int64_t i = 0; i < kPerLine; ++i) std::memcpy(line + i * kStep, element, kBytes);
    for (; size >= kPerLine; size -= kPerLine, target += sizeof(line)) {
      std::memcpy(target, line, sizeof(line));
    }
  }
  for (std::int64_t i = 0; i < size; ++i) {
    std::memcpy(target + i * target_stride * kStep, source + i * source_stride * kStep, kBytes);
  }
}

// Whether a long row of the output takes each element from a different line of an input, which the
// next row then needs again.
bool HasTransposedInput(const StridedSpace<3>& space) {
  if (space.rank < 2 || space.dimensions[0].size <= kTileColumns) return false;
  const auto is_transposed = [&](ElementOperand input) {
    const std::int64_t to_next_row = std::abs(space.dimensions[1].strides[input]);
    return to_next_row != 0 && to_next_row < std::abs(space.dimensions[0].strides[input]);
  };
  return is_transposed(kInputElement) || is_transposed(kOtherElement);
}

template <typename VisitRun>
void VisitTiles(const StridedSpace<3>& space, std::int64_t cost, const VisitRun& visit_run) {
  const std::int64_t width = space.dimensions[0].size, rows = space.count / width;
  const std::int64_t tiles_down = CeilDiv(rows, kTileRows);
  const auto visit_tiles = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t tile = begin; tile < end; ++tile) {
      const std::int64_t top = tile % tiles_down * kTileRows;
      const std::int64_t left = tile / tiles_down * kTileColumns;
      for (std::int64_t row = top; row < std::min(top + kTileRows, rows); ++row) {
        visit_run(row * width + left, std::min(kTileColumns, width - left));
      }
    }
  };
  ParallelFor(tiles_down * CeilDiv(width, kTileColumns),
              GrainFor(std::min(rows, kTileRows) * kTileColumns * cost), visit_tiles);
}

}  // namespace

void VisitRuns(const Tensor& out, const Tensor& input, const Tensor& other, std::int64_t cost,
               void (*visit)(const void* body, const ElementRun& run), const void* body) {
  const StridedSpace<3> space = ElementSpace(out, input, other);
  const auto& row = space.dimensions[0];
  const Tensor* const tensors[] = {&out, &input, &other};
  // An output that is also an input is in the cache already.
  const auto out_bytes = static_cast<std::int64_t>(out.element_size());
  const bool streams = space.count * out_bytes >= kLeastStreamedBytes &&
                       out.data() != input.data() && out.data() != other.data() &&
                       BytesToLine(out.data()) % out_bytes == 0;
  const auto visit_run = [&](std::int64_t position, std::int64_t size) {
    ElementRun run;
    run.size = size;
    run.streams = streams && size >= kLeastStreamedRun;
    const Offsets<3> offsets = space[position];
    for (int t = 0; t < 3; ++t) {
      const auto element_bytes = static_cast<std::int64_t>(tensors[t]->element_size());
      run.starts[t] = static_cast<char*>(tensors[t]->data()) + offsets[t] * element_bytes;
      run.strides[t] = row.strides[t];
    }
    visit(body, run);
  };
  if (HasTransposedInput(space)) return VisitTiles(space, cost, visit_run);

  const auto visit_shares = [&](std::int64_t first, std::int64_t last) {
    const std::int64_t end = std::min(last * kShareSize, space.count);
    std::int64_t position = first * kShareSize;
    std::int64_t left_in_row = position == 0 ? row.size : row.size - position % row.size;
    for (; position < end; position += left_in_row, left_in_row = row.size) {
      visit_run(position, std::min(left_in_row, end - position));
    }
  };
  // The smallest calls are all overhead, so they do not even ask about threads.
  if (space.count <= kShareSize) return visit_shares(0, 1);
  ParallelForBalanced(CeilDiv(space.count, kShareSize), GrainFor(kShareSize * cost), visit_shares);
}

void CopyElements(void* target, std::int64_t target_stride, const void* source,
                  std::int64_t source_stride, std::int64_t size, std::size_t element_bytes) {
  if (target == source) return;
  if (target_stride == 1 && source_stride == 1) {
    std::memcpy(target, source, size * element_bytes);
    return;
  }
  const auto copy = [&](auto strided) {
    strided(static_cast<char*>(target), target_stride, static_cast<const char*>(source),
            source_stride, size);
  };
  if (element_bytes == 16) return copy(CopyStrided<16>);
  DispatchSize(element_bytes, [&](auto zero) { copy(CopyStrided<sizeof(zero)>); });
}

void StreamElements(void* target, std::int64_t target_stride, const void* source,
                    std::int64_t source_stride, std::int64_t size, std::size_t element_bytes,
                    const void* next) {
  const std::int64_t bytes = size * static_cast<std::int64_t>(element_bytes);
  if (target_stride != 1 || source_stride != 1 || bytes < 4 * kCacheLineBytes) {
    return CopyElements(target, target_stride, source, source_stride, size, element_bytes);
  }
  auto* const to = static_cast<char*>(target);
  const auto* const from = static_cast<const char*>(source);
  std::int64_t done = BytesToLine(to);
  if (done > 0) std::memcpy(to, from, done);
  for (; done + kCacheLineBytes <= bytes; done += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(next) + done, 0, 2);
    StreamBytes<kCacheLineBytes>(to + done, from + done);
  }
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace infini::ops::cpu
