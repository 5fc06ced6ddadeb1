// Any format and sizes are either refused, or give a row that holds the whole layout.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "infini/ops/error.h"
#include "infini/ops/pack_weight.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace infini::ops;
  std::int32_t sides[2];
  if (size <= sizeof(sides)) return 0;
  std::memcpy(sides, data, sizeof(sides));
  const auto [n, k] = sides;
  const std::string text(data + sizeof(sides), data + size);
  // Few random texts would get past the first word.
  for (const std::string& format : {text, "int4_g" + text, "int4_g" + text + "_f16_zp"}) {
    try {
      if (PackedRowSize(format, n, k / 32 * std::int64_t{32}, Device()) <= k / 32 * 16)
        std::abort();
    } catch (const Error&) {
      continue;
    }
  }
  return 0;
}
