#include "primitives/product/formats/format.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>

#include "core/check.h"
#include "primitives/product/formats/layouts.h"

namespace infini::ops {
namespace {

// Positions within a matrix, and a group more, then fit an `int`.
constexpr std::int64_t kMaxSide = (1 << 30) - 1;

constexpr int kWholeRows = 0;
constexpr int kLeastIntegerGroup = 32;

struct FormatRecord {
  std::string_view name;
  PackedLayout layout;
  int group_size;
  int k_multiple;  // A power of two.
  bool is_gguf;
};

// Every format but the `int` ones, whose names have parameters.
constexpr FormatRecord kFormats[] = {
    {"fp8", PackedLayout::kFp8, kWholeRows, 1, false},
    {"fp8_g128", PackedLayout::kFp8Blocks, 128, 1, false},
    {"mxfp4", PackedLayout::kMxFp4, 32, 32, false},
    {"nvfp4", PackedLayout::kNvFp4, 16, 16, false},
    {"q4_0", PackedLayout::kInt4, 32, 32, true},
    {"q4_1", PackedLayout::kAffine4, 32, 32, true},
    {"q5_0", PackedLayout::kInt5, 32, 32, true},
    {"q5_1", PackedLayout::kAffine5, 32, 32, true},
    {"q8_0", PackedLayout::kInt8, 32, 32, true},
    {"q4_k", PackedLayout::kQ4K, 32, 256, true},
    {"q5_k", PackedLayout::kQ5K, 32, 256, true},
    {"q6_k", PackedLayout::kQ6K, 16, 256, true},
    {"iq4_nl", PackedLayout::kIq4Nl, 32, 32, true},
    {"iq4_xs", PackedLayout::kIq4Xs, 32, 256, true},
};

struct ParsedFormat {
  PackedFormat format;
  int k_multiple;
};

bool Take(std::string_view& text, std::string_view prefix) {
  const bool is_there = text.starts_with(prefix);
  if (is_there) text.remove_prefix(prefix.size());
  return is_there;
}

// What follows `int4_g` or `int8_g`.
std::optional<ParsedFormat> ParseInteger(PackedLayout layout, std::string_view text) {
  unsigned group_size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), group_size);
  if (error != std::errc() || group_size > kMaxSide || group_size % kLeastIntegerGroup != 0) {
    return std::nullopt;
  }
  text.remove_prefix(end - text.data());
  PackedFormat format{.layout = layout, .group_size = static_cast<int>(group_size)};
  if (Take(text, "_bf16")) {
    format.scale_dtype = DataType::kBFloat16;
  } else if (!Take(text, "_f16")) {
    return std::nullopt;
  }
  format.has_zero_points = Take(text, "_zp");
  format.is_permuted = Take(text, "_perm");
  if (!text.empty()) return std::nullopt;
  return ParsedFormat{format, kLeastIntegerGroup};
}

std::optional<ParsedFormat> Parse(std::string_view name) {
  if (Take(name, "int4_g")) return ParseInteger(PackedLayout::kInt4, name);
  if (Take(name, "int8_g")) return ParseInteger(PackedLayout::kInt8, name);
  for (const FormatRecord& record : kFormats) {
    if (record.name != name) continue;
    return ParsedFormat{
        {.layout = record.layout, .is_gguf = record.is_gguf, .group_size = record.group_size},
        record.k_multiple};
  }
  return std::nullopt;
}

[[noreturn]] void FailOnUnknown(std::string_view name) {
  std::string names;
  for (const FormatRecord& record : kFormats) names.append(record.name).append(", ");
  Fail(Error::Kind::kArgument, "format must be ", names,
       "or int{4 or 8}_g{G}_{f16 or bf16}[_zp][_perm], where G is 0 or a multiple of 32, got \"",
       name, "\"");
}

template <typename Tile>
void SizeTile(TypeTag<Tile> /*tile*/, PackedFormat& format) {
  format.tile_bytes = sizeof(Tile);
}

template <int kBits>
void SizeTile(TypeTag<IntegerTile<kBits>> /*tile*/, PackedFormat& format) {
  if (format.group_size == kLeastIntegerGroup) {
    format.scale_slots = kTileColumns / kLeastIntegerGroup;
  } else {
    const bool has_one_group =
        format.group_size % kTileColumns == 0 || format.group_size >= format.k;
    format.scale_slots = has_one_group ? 1 : 2;
  }
  format.tile_bytes = IntegerTile<kBits>::Bytes(format.scale_slots, format.has_zero_points);
}

// A step of FNV-1a.
template <typename T>
constexpr std::uint64_t Mixed(std::uint64_t hash, T value) {
  return (hash ^ static_cast<std::uint64_t>(value)) * 0x100000001b3;
}

constexpr std::uint64_t kVersionHash = [] {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : std::string_view(INFINI_OPS_VERSION)) hash = Mixed(hash, letter);
  return hash;
}();

// The top bit is set, so that it is never 0.
template <typename... Parts>
std::uint64_t TagOf(Parts... parts) {
  std::uint64_t hash = kVersionHash;
  ((hash = Mixed(hash, parts)), ...);
  return hash | std::uint64_t{1} << 63;
}

std::int64_t TrailerBytes(const PackedFormat& format) {
  if (format.is_permuted) return format.k * std::int64_t{sizeof(std::int32_t)};
  if (!HasRowScales(format.layout)) return 0;
  return RoundUp(format.n, kTileRows) * std::int64_t{sizeof(float)};
}

}  // namespace

PackedFormat FormatNamed(std::string_view name, std::int64_t n, std::int64_t k,
                         Device::Type platform) {
  const std::optional<ParsedFormat> parsed = Parse(name);
  if (!parsed) FailOnUnknown(name);
  Require(n >= 1 && n <= kMaxSide, "a packed weight must have 1 to ", kMaxSide,
          " rows, got n = ", n);
  Require(k >= 1 && k <= kMaxSide && (k & (parsed->k_multiple - 1)) == 0, "format \"", name,
          "\" needs a k that is a multiple of ", parsed->k_multiple, ", above 0 and at most ",
          kMaxSide, ", got k = ", k);
  PackedFormat format = parsed->format;
  format.is_for_cpu = platform == Device::Type::kCpu;
  format.n = static_cast<int>(n);
  format.k = static_cast<int>(k);
  if (format.group_size == kWholeRows) format.group_size = format.k;
  VisitTile(format.layout, [&](auto tile) { SizeTile(tile, format); });
  format.tag = TagOf(platform, format.layout, format.scale_dtype, format.has_zero_points,
                     format.is_permuted, format.is_gguf, format.group_size, n, k);
  return format;
}

std::int64_t RowSizeOf(const PackedFormat& format) {
  const auto least = CeilDiv<std::int64_t>(format.TrailerOffset() + TrailerBytes(format), format.n);
  // Each matrix of a stack is then aligned like the first. `n & -n` is the lowest bit of `n`.
  const int alignment = format.n % kTileRows == 0 ? kHeaderBytes : kPackedAlignment;
  const std::int64_t step = alignment / std::min(format.n & -format.n, alignment);
  return (least + step - 1) & -step;
}

}  // namespace infini::ops
