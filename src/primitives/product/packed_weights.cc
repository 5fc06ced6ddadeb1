#include "primitives/product/packed_weights.h"

#include "core/bad_index.h"

namespace infini::ops {

void RequireOwnTags(const PackedMatrices& packed) {
  for (int64_t expert = 0; expert < packed.count; ++expert) {
    if (!packed.format.IsTagOf(packed[expert])) {
      Fail(Error::Kind::kBadIndex, DescribeForeignTag("packed", expert));
    }
  }
}

}  // namespace infini::ops
