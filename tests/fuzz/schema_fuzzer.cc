// Any text is either refused or parsed, and a call can be matched against what was parsed.

#include <cstdint>

#include "core/arguments.h"
#include "core/schema.h"
#include "infini/ops/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace infini::ops;
  const Tensor tensor(nullptr, {0});
  const Value values[] = {Value(tensor), Value(Scalar::Int(1)), Value(), Value(tensor)};
  const std::string_view keywords[] = {"x"};
  try {
    const Schema schema({reinterpret_cast<const char*>(data), size});
    for (std::size_t count = 1; count <= std::size(values); ++count) {
      std::string why_not;
      Arguments().Bind(schema, schema, {{values, count}, {}}, &why_not);
      Arguments().Bind(schema, schema, {{values, count}, keywords}, &why_not);
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
