// The SIMD layer. A kernel file is compiled once per CPU level and puts its code in
// `namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL`, where these names live:
//
//   ForEachVector(size, [&](int64_t i, int count) {
//     const Vector x = LoadPartial(input + i, count);
//     StorePartial(out + i, x * Sigmoid(x), count);
//   });

#pragma once

#include "cpu/base/simd/math.h"    // IWYU pragma: export
#include "cpu/base/simd/memory.h"  // IWYU pragma: export
#include "cpu/base/simd/vector.h"  // IWYU pragma: export
