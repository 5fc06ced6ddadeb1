#pragma once

// The primitive behind `argmax`: where the first maximum of each row lies.

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/features.h"
#include "core/strided.h"

namespace infini::ops {

struct FirstMaximum {
  static constexpr std::string_view kName = "first_maximum";

  struct Args {
    INFINI_OPS_HOST_DEVICE void Store(std::int64_t offset, std::int64_t index) const {
      if (out_dtype == DataType::kInt64) {
        static_cast<std::int64_t*>(out)[offset] = index;
      } else {
        static_cast<std::int32_t*>(out)[offset] = static_cast<std::int32_t>(index);
      }
    }

    const void* input;
    DataType dtype;
    void* out;
    DataType out_dtype;
    StridedSpace<2> rows;     // Of `input` and `out`. There is at least one.
    StridedSpace<1> columns;  // Of one row, which is not empty.
  };

  // A number that orders as `x` does, with -0 equal to 0 and every NaN above infinity.
  template <typename T>
  INFINI_OPS_HOST_DEVICE static auto Rank(T x) {
    if constexpr (std::is_integral_v<T>) {
      return x;
    } else if constexpr (std::is_same_v<T, double>) {
      return RankOfBits<std::int64_t>(BitCast<std::int64_t>(x), INT64_MAX, 0x7ffLL << 52);
    } else {
      return RankOfBits<std::int32_t>(BitCast<std::int32_t>(ToFloat(x)), INT32_MAX, 0xff << 23);
    }
  }

  // A row's best so far.
  struct Candidate {
    INFINI_OPS_HOST_DEVICE Candidate Or(const Candidate& other) const {
      return rank > other.rank || (rank == other.rank && index < other.index) ? *this : other;
    }

    std::int64_t rank = INT64_MIN;
    std::int64_t index = INT64_MAX;
  };

  static constexpr Features kRealTypes{kFloats, DataType::kFloat64, kSignedIntegers,
                                       DataType::kUInt8};

  // Calls `body` with a zero of the C++ type of `dtype`, which is one of `kRealTypes`.
  template <typename Body>
  static void DispatchReal(DataType dtype, const Body& body) {
    switch (dtype) {
      case DataType::kInt8:
        return body(std::int8_t{});
      case DataType::kInt16:
        return body(std::int16_t{});
      case DataType::kInt32:
        return body(std::int32_t{});
      case DataType::kInt64:
        return body(std::int64_t{});
      case DataType::kUInt8:
        return body(std::uint8_t{});
      case DataType::kFloat64:
        return body(0.0);
      default:
        return DispatchFloat(dtype, body);
    }
  }

 private:
  template <typename Bits>
  INFINI_OPS_HOST_DEVICE static Bits RankOfBits(Bits bits, Bits all_but_sign, Bits infinity) {
    const Bits magnitude = bits & all_but_sign;
    if (magnitude > infinity) return all_but_sign;
    return bits < 0 ? -magnitude : magnitude;
  }
};

inline Features FeaturesOf(const FirstMaximum::Args& args) {
  return Features(args.dtype, args.out_dtype);
}

}  // namespace infini::ops
