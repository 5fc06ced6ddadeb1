// Any format and sizes are either refused, or give a row that holds the whole layout.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "infini/ops/error.h"
#include "infini/ops/pack_weight.h"

namespace {

void CheckRowSize(const std::string& format, std::int64_t n, std::int64_t k) {
  using namespace infini::ops;
  std::int64_t row_size = 0;
  try {
    row_size = PackedRowSize(format, n, k, Device());
  } catch (const Error&) {
    return;
  }
  // No code has fewer than 4 bits, and each expert of a stack must be aligned.
  if (row_size <= k / 2 || n * row_size % 16 != 0) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::int32_t sides[2];
  if (size <= sizeof(sides)) return 0;
  std::memcpy(sides, data, sizeof(sides));
  const auto [n, k] = sides;
  const std::string text(data + sizeof(sides), data + size);
  // Few random texts would get past the first word, and few depths are whole blocks.
  for (const std::string& format : {text, "q" + text, "iq4_" + text, "fp" + text, text + "fp4",
                                    "int4_g" + text, "int8_g" + text + "_f16_zp_perm"}) {
    for (const std::int32_t depth : {k, k / 32 * 32, k / 256 * 256}) CheckRowSize(format, n, depth);
  }
  return 0;
}
