// For pages that keep a column's tokens side by side. A block takes a tile of tokens and vectors:
// it reads along the tokens' rows, and turns the tile in shared memory to write along the pages.

#include "gpu/base/reduce.cuh"
#include "gpu/cache/write_cache.cuh"

namespace infini::ops::gpu {
namespace {

// In vectors, and in tokens, of which this many fill a 32-byte sector of 16-bit floats.
constexpr int kTileSide = 16;
constexpr int kThreads = kTileSide * kTileSide;

template <typename T>
struct Problem {
  CachePlaces places;
  CacheSide<T, kVectorSize<T>> key, value;
  CacheSide<T, 1> value_by_element;
  Divisor tiles_across, head_size;
  std::int64_t tokens;
  std::int64_t width;  // A token's heads count as one row.
};

template <typename T, bool kQuantizes>
__global__ void __launch_bounds__(kThreads) WriteTilesKernel(const Problem<T> problem) {
  constexpr int kSize = kVectorSize<T>;
  using Vec = Vector<T, kSize>;
  // Each token's row is padded by a vector, so that a column spreads over the banks.
  __shared__ Vec keys[kTileSide][kTileSide + 1], values[kTileSide][kTileSide + 1];
  __shared__ CachePlace places[kTileSide];
  AllowNextKernel();

  const int major = threadIdx.x / kTileSide, minor = threadIdx.x % kTileSide;
  std::int64_t tile = blockIdx.x;
  const std::int64_t first_column = problem.tiles_across.Split(tile) * kTileSide * kSize;
  const std::int64_t first_token = tile * kTileSide;
  // Calls `visit(head, column)` for a column of the tile, unless it lies past the last head.
  const auto at_column = [&](int in_tile, const auto& visit) {
    std::int64_t head = first_column + in_tile;
    if (head >= problem.width) return;
    const std::int64_t column = problem.head_size.Split(head);
    visit(head, column);
  };

  const T* key_source = nullptr;
  const T* value_source = nullptr;
  if (first_token + major < problem.tokens) {
    at_column(minor * kSize, [&](std::int64_t head, std::int64_t column) {
      key_source = problem.key.Source(first_token + major, 0, head, column);
      value_source = problem.value.Source(first_token + major, 0, head, column);
      Prefetch(key_source);
      Prefetch(value_source);
    });
  }
  const bool locates = major == 0 && first_token + minor < problem.tokens;
  if (locates) Prefetch(problem.places.IndexAddress(first_token + minor));
  WaitForPreviousKernel();

  Vec key{}, value{};
  if (key_source != nullptr) {
    key = Vec::Load(key_source);
    value = Vec::Load(value_source);
  }
  if (major == 0) {
    const auto slot =
        locates ? problem.places.Index(first_token + minor) : WriteCache::kPaddingSlot;
    places[minor] = problem.places.Locate(slot, 0, 0);
  }
  keys[major][minor] = key;
  values[major][minor] = value;
  __syncthreads();

  // A prompt's tokens share pages, so lanes go along them. In decoding each has a page of its own,
  // and lanes go along the columns, which at least share cache lines: twice as fast on an H100.
  const CachePlace place = places[minor];
  const bool leaves_page = place.page >= 0 && place.page != places[(minor + 1) % kTileSide].page;
  const bool is_scattered = WarpReduce<kTileSide>(leaves_page ? 1 : 0, Sum{}) > kTileSide / 2;
  if (place.page >= 0) {
    at_column(major * kSize, [&](std::int64_t head, std::int64_t column) {
      problem.key.template Store<kQuantizes>(place, head, column, keys[minor][major]);
      if (is_scattered) return;
      problem.value.template Store<kQuantizes>(place, head, column, values[minor][major]);
    });
  }
  if (!is_scattered || places[major].page < 0) return;
#pragma unroll 2
  for (int in_tile = minor; in_tile < kTileSide * kSize; in_tile += kTileSide) {
    at_column(in_tile, [&](std::int64_t head, std::int64_t column) {
      const auto element = Vector<T, 1>::Load(reinterpret_cast<const T*>(values[major]) + in_tile);
      problem.value_by_element.template Store<kQuantizes>(places[major], head, column, element);
    });
  }
}

bool WriteCacheByTile(const Context& context, const WriteCache::Args& args) {
  const Tensor& source = args.key.source;
  const std::int64_t tokens = Dim(source, 0), width = Dim(source, 2) * Dim(source, 3);
  // A thread for each element is quicker until that gives every multiprocessor a block.
  const bool is_small =
      tokens * width <= std::int64_t{kItemThreads} * FactsOf(context).multiprocessors;
  if (!IsTokenMinor(args) || !HasVectors(args) || is_small) return false;
  if (Dim(args.value.source, 3) != Dim(source, 3)) return false;
  return DispatchFloat(source.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const auto tiles_across = CeilDiv<std::int64_t>(width, kTileSide * kVectorSize<T>);
    const std::int64_t tiles = CeilDiv<std::int64_t>(tokens, kTileSide) * tiles_across;
    if (tiles > kLargestGrid) return false;
    const Problem<T> problem{{context, args},
                             {args.key, args.format},
                             {args.value, args.format},
                             {args.value, args.format},
                             Divisor(tiles_across),
                             Divisor(Dim(source, 3)),
                             tokens,
                             width};
    Launch(context, args.quantizes() ? WriteTilesKernel<T, true> : WriteTilesKernel<T, false>,
           {static_cast<unsigned>(tiles), kThreads}, problem);
    return true;
  });
}

INFINI_OPS_GPU_KERNEL(WriteCache, WriteCacheByTile, Level::kPortable, kSlotWrites, /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
