#include "emulator/blas.h"

#include <cstdint>

#include "core/float_formats.h"

namespace infini::emulator {

int Blas::GemmStridedBatched(Handle /*handle*/, bool transposes_a, bool transposes_b, int m, int n,
                             int k, const float* alpha, const void* a, Type a_type, int lda,
                             long long a_stride, const void* b, Type b_type, int ldb,
                             long long b_stride, const float* beta, void* c, Type c_type, int ldc,
                             long long c_stride, int batch) {
  constexpr int kInvalidValue = 7;
  if (lda < (transposes_a ? k : m) || ldb < (transposes_b ? n : k) || ldc < m) return kInvalidValue;
  const auto at = [](bool transposes, std::int64_t leading, std::int64_t row, std::int64_t column) {
    return transposes ? column + row * leading : row + column * leading;
  };
  for (std::int64_t item = 0; item < std::int64_t{batch} * m * n; ++item) {
    const std::int64_t row = item % m, column = item / m % n, matrix = item / m / n;
    double sum = 0;
    for (int i = 0; i < k; ++i) {
      sum += double{ops::LoadFloat(a, a_type, matrix * a_stride + at(transposes_a, lda, row, i))} *
             ops::LoadFloat(b, b_type, matrix * b_stride + at(transposes_b, ldb, i, column));
    }
    const std::int64_t index = matrix * c_stride + at(false, ldc, row, column);
    const double addend = *beta == 0 ? 0 : *beta * ops::LoadFloat(c, c_type, index);
    ops::DispatchFloat(c_type, [&](auto zero) {
      using T = decltype(zero);
      static_cast<T*>(c)[index] = ops::FromFloat<T>(static_cast<float>(*alpha * sum + addend));
    });
  }
  return kSuccess;
}

}  // namespace infini::emulator
