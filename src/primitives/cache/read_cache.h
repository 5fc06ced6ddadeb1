#pragma once

#include <cstdint>
#include <string_view>

#include "core/float_formats.h"
#include "core/views.h"
#include "primitives/indices.h"

namespace infini::ops {

// Reads tokens back from a paged cache. A slot of -1 gives zeros.
struct ReadCache {
  static constexpr std::string_view kName = "read_cache";

  struct Args {
    Tensor cache;        // [N, P, D], of the dtype of `out` or fp8.
    Tensor slots;        // [T]
    const float* scale;  // The factor on an fp8 cache.
    Tensor out;          // [T, D]

    std::int64_t num_slots() const { return Dim(cache, 0) * Dim(cache, 1); }

    // Calls `body` with a zero of the C++ type of `out`, and one of that of `cache`.
    template <typename Body>
    void DispatchTypes(const Body& body) const {
      DispatchFloat(out.dtype(), [&](auto zero) {
        if (cache.dtype() == DataType::kFloat8E4M3) return body(zero, Float8E4M3{});
        if (cache.dtype() == DataType::kFloat8E5M2) return body(zero, Float8E5M2{});
        if (cache.dtype() != out.dtype()) FailOnUnhandled(cache.dtype());
        body(zero, zero);
      });
    }
  };
};

inline Features FeaturesOf(const ReadCache::Args& args) {
  return Features(args.cache.dtype(), args.slots.dtype(), args.out.dtype());
}

}  // namespace infini::ops
