#include "primitives/product/formats/format.h"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <optional>

#include "core/check.h"
#include "core/strided.h"
#include "primitives/product/formats/layouts.h"

namespace infini::ops {
namespace {

// Positions within a matrix, and a group more, then fit an `int`.
constexpr std::int64_t kMaxSide = (1 << 30) - 1;

bool Take(std::string_view& text, std::string_view prefix) {
  const bool is_there = text.starts_with(prefix);
  if (is_there) text.remove_prefix(prefix.size());
  return is_there;
}

// A group size of 0 stands for whole rows.
std::optional<PackedFormat> ParseInt4(std::string_view text) {
  if (!Take(text, "int4_g")) return std::nullopt;
  unsigned group_size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), group_size);
  if (error != std::errc() || group_size > kMaxSide || group_size % Int4Layout::kBlock != 0) {
    return std::nullopt;
  }
  text.remove_prefix(end - text.data());
  PackedFormat format{.layout = PackedLayout::kInt4, .group_size = static_cast<int>(group_size)};
  if (Take(text, "_bf16")) {
    format.scale_dtype = DataType::kBFloat16;
  } else if (!Take(text, "_f16")) {
    return std::nullopt;
  }
  format.has_zero_points = Take(text, "_zp");
  return text.empty() ? std::optional(format) : std::nullopt;
}

// FNV-1a, with the top bit set so that it is never 0.
std::uint64_t TagOf(const PackedFormat& format, Device::Type platform) {
  std::uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](auto value) {
    hash = (hash ^ static_cast<std::uint64_t>(value)) * 0x100000001b3;
  };
  std::ranges::for_each(std::string_view(INFINI_OPS_VERSION), mix);
  mix(platform);
  mix(format.layout);
  mix(format.scale_dtype);
  mix(format.has_zero_points);
  mix(format.group_size);
  mix(format.n);
  mix(format.k);
  return hash | std::uint64_t{1} << 63;
}

}  // namespace

PackedFormat FormatNamed(std::string_view name, std::int64_t n, std::int64_t k,
                         Device::Type platform) {
  const std::optional<PackedFormat> parsed = ParseInt4(name);
  if (!parsed) {
    Fail(Error::Kind::kArgument,
         "format must be int4_g{G}_{f16 or bf16}[_zp], where G is 0 or a multiple of 32, got \"",
         name, "\"");
  }
  PackedFormat format = *parsed;
  Require(n >= 1 && n <= kMaxSide, "a packed weight must have 1 to ", kMaxSide,
          " rows, got n = ", n);
  VisitLayout({.layout = format.layout, .group_size = 1}, [&](const auto& layout) {
    Require(k >= 1 && k <= kMaxSide && k % layout.kBlock == 0, "format \"", name,
            "\" needs a k that is a multiple of ", layout.kBlock, ", above 0 and at most ",
            kMaxSide, ", got k = ", k);
  });
  format.n = static_cast<int>(n);
  format.k = static_cast<int>(k);
  if (format.group_size == 0) format.group_size = format.k;
  format.tag = TagOf(format, platform);
  return format;
}

std::int64_t RowSizeOf(const PackedFormat& format) {
  std::int64_t bytes = 0;
  VisitLayout(format, [&](const auto& layout) { bytes = layout.Bytes(); });
  // Each matrix of a stack is then aligned like the first.
  const std::int64_t step = kPackedAlignment / std::gcd(format.n, kPackedAlignment);
  return RoundUp(CeilDiv<std::int64_t>(bytes, format.n), step);
}

}  // namespace infini::ops
