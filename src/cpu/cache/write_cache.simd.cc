#include "primitives/cache/write_cache.h"

#include <utility>

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/streaming_stores.h"
#include "cpu/elementwise/quantize.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename T, typename Stored>
class SideWriter {
 public:
  SideWriter(const WriteCache::Side& side, DataType format, bool streams)
      : source_(side.source),
        cache_(side.cache),
        heads_(Dim(side.cache, 2)),
        chunks_(Dim(side.cache, 3)),
        chunk_size_(Dim(side.cache, 4)),
        token_stride_(source_.strides[Dim(side.source, 1) > 1 ? 1 : 0]),
        format_(format),
        streams_(streams) {
    if (side.scale) scales_ = RankedView<const float, 1>(*side.scale);
    // Heads that follow one another on both sides are copied as one.
    if (std::is_same_v<T, Stored> && chunks_ == 1 &&
        cache_.strides[2] == chunk_size_ * cache_.strides[4] &&
        source_.strides[2] == chunk_size_ * source_.strides[3]) {
      chunk_size_ *= std::exchange(heads_, 1);
    }
  }

  void Write(std::int64_t entry, std::int64_t step, std::int64_t page, std::int64_t place) const {
    for (std::int64_t head = 0; head < heads_; ++head) {
      for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
        WriteChunk(cache_.At(page, place, head, chunk),
                   source_.At(entry, step, head, chunk * chunk_size_), head);
      }
    }
  }

 private:
  void WriteChunk(Stored* target, const T* source, [[maybe_unused]] std::int64_t head) const {
    const std::int64_t target_stride = cache_.strides[4], source_stride = source_.strides[3];
    if constexpr (std::is_same_v<T, Stored>) {
      if (streams_) {
        StreamElements(target, target_stride, source, source_stride, chunk_size_, sizeof(T),
                       source + token_stride_);
      } else {
        CopyElements(target, target_stride, source, source_stride, chunk_size_, sizeof(T));
      }
    } else if constexpr (std::is_same_v<Stored, Float8E4M3>) {
      ForEachVector(chunk_size_, [=, scale = *scales_.At(head)](std::int64_t i, int count) {
        const Vector scaled = LoadStrided(source + i * source_stride, source_stride, count) / scale;
        StoreBytes(&target[i * target_stride].bits, target_stride, QuantizedBytes<false>(scaled),
                   count);
      });
    } else {
      const float scale = *scales_.At(head);
      for (std::int64_t i = 0; i < chunk_size_; ++i) {
        target[i * target_stride] =
            FromFloat<Stored>(ScaleForFloat8(ToFloat(source[i * source_stride]), scale, format_));
      }
    }
  }

  RankedView<const T, 4> source_;
  RankedView<Stored, 5> cache_;
  RankedView<const float, 1> scales_;
  std::int64_t heads_, chunks_, chunk_size_, token_stride_;
  DataType format_;
  bool streams_;
};

template <typename T, typename Stored>
void WriteTokens(const WriteCache::Args& args) {
  const auto elements =
      static_cast<std::int64_t>(args.key.source.numel() + args.value.source.numel());
  const bool streams = elements * std::int64_t{sizeof(Stored)} >= kLeastStreamedBytes;
  const SideWriter<T, Stored> key(args.key, args.format, streams);
  const SideWriter<T, Stored> value(args.value, args.format, streams);
  const IndexView<1> indices(args.indices);
  const Tensor& source = args.key.source;
  const std::int64_t steps = Dim(source, 1), page_size = Dim(args.key.cache, 1);
  const std::int64_t cost = args.quantizes() ? kCostlyElement : kCheapElement;
  const std::int64_t grain =
      GrainFor(Dim(source, 2) * (Dim(source, 3) + Dim(args.value.source, 3)) * cost);
  const bool appends = args.addressing == WriteCache::Addressing::kAppend;
  ParallelForBalanced(Dim(source, 0) * steps, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token) {
      const std::int64_t entry = token / steps, step = token % steps;
      const std::int64_t index = indices(entry);
      if (index == WriteCache::kPaddingSlot) continue;
      const std::int64_t page = appends ? entry : index / page_size;
      const std::int64_t place = appends ? index + step : index % page_size;
      key.Write(entry, step, page, place);
      value.Write(entry, step, page, place);
    }
    if (streams) FinishStreaming();
  });
}

bool WriteCacheByToken(const Context& /*context*/, const WriteCache::Args& args) {
  args.RequireIndicesInRange();
  DispatchFloat(args.key.source.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (args.format == DataType::kFloat8E4M3) return WriteTokens<T, Float8E4M3>(args);
    if (args.format == DataType::kFloat8E5M2) return WriteTokens<T, Float8E5M2>(args);
    if (args.format != args.key.source.dtype()) FailOnUnhandled(args.format);
    WriteTokens<T, T>(args);
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(WriteCache, WriteCacheByToken,
                      Features(kSlotWrites, WriteCache::Feature::kAppend));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
