// An expert layer. Each chunk of tokens is copied into the order of its experts, goes through two
// products with ragged groups, and is summed back. The products choose a method for each expert.

#include <cstdint>
#include <utility>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/elementwise/quantize.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// A stable counting sort of the slots that have an expert, each of which becomes a row.
class SortedSlots {
 public:
  SortedSlots(const experts::Choices& choices, int64_t num_tokens)
      : ends_(choices.num_experts),
        row_of_slot_(num_tokens * choices.top_k),
        token_of_row_(num_tokens * choices.top_k) {
    const auto for_each_slot = [&](const auto& body) {
      for (int token = 0; token < num_tokens; ++token) {
        for (int place = 0; place < choices.top_k; ++place) {
          body(token, place, choices.ExpertAt(token, place));
        }
      }
    };
    // `ends_` holds each expert's count, then its next free row, which stops at its end.
    for (int expert = 0; expert < choices.num_experts; ++expert) ends_[expert] = 0;
    for_each_slot([&](int /*token*/, int /*place*/, int expert) {
      if (expert != experts::Choices::kNoExpert) ++ends_[expert];
    });
    for (int expert = 0; expert < choices.num_experts; ++expert) {
      const int32_t count = std::exchange(ends_[expert], num_rows_);
      num_rows_ += count;
    }
    for_each_slot([&](int token, int place, int expert) {
      const int row = expert == experts::Choices::kNoExpert ? kNoRow : ends_[expert]++;
      row_of_slot_[token * choices.top_k + place] = row;
      if (row != kNoRow) token_of_row_[row] = token;
    });
  }

  int64_t num_rows() const { return num_rows_; }
  const int32_t* ends() const { return ends_.data(); }
  const int32_t* rows() const { return row_of_slot_.data(); }
  int64_t TokenOf(int64_t row) const { return token_of_row_[row]; }

 private:
  static constexpr int kNoRow = -1;

  int32_t num_rows_ = 0;
  Scratch<int32_t> ends_;
  Scratch<int32_t> row_of_slot_;
  Scratch<int32_t> token_of_row_;
};

template <typename T>
class LayerRun {
 public:
  LayerRun(const Context& context, const ExpertLayer::Args& args)
      : context_(context), args_(args), slots_(args.choices, args.num_tokens) {}

  void Run() const {
    Gather();
    Project(args_.gate_up, wide_rows_.data(), inner_rows_.data());
    Project(args_.down, inner_rows_.data(), wide_rows_.data());
    ops::Run<ExpertSum>(context_, args_.SumOfRows(wide_rows_.data(), slots_.rows()));
  }

 private:
  void Gather() const {
    const int64_t stride = args_.input.column_stride;
    ParallelFor(slots_.num_rows(), GrainFor(width_), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* const source = args_.input.At<const T>(0, slots_.TokenOf(row), 0);
        T* const target = &wide_rows_[row * width_];
        if (stride == 1) __builtin_memcpy(target, source, width_ * sizeof(T));
        for (int64_t i = 0; stride != 1 && i < width_; ++i) target[i] = source[i * stride];
      }
    });
  }

  void Project(experts::Projection product, T* rows, T* out) const {
    const int64_t m = slots_.num_rows(), k = product.k;
    if (m == 0 || product.n == 0) return;
    product.m = m;
    product.groups.ends = slots_.ends();
    product.groups.end_stride = 1;
    product.out = {out, 0, product.OutColumns(), 1};
    product.SetRows(rows);
    if (!product.TakesFloat8Rows()) return ops::Run<Product>(context_, product);

    const int64_t scales_per_row = product.ScalesPerRow();
    const Quantizer quantizer = product.RowQuantizer();
    const Scratch<uint8_t> bytes(m * k);
    const Scratch<float> scales(m * scales_per_row);
    ParallelFor(m, GrainFor(4 * k), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        QuantizeRow(quantizer, rows + row * k, 1, k, &bytes[row * k], 1,
                    &scales[row * scales_per_row]);
      }
    });
    product.SetRows(bytes.data(), scales.data());
    ops::Run<Product>(context_, product);
  }

  const Context& context_;
  const ExpertLayer::Args& args_;
  const SortedSlots slots_;
  const int64_t width_ = args_.down.n;
  const Scratch<T> inner_rows_{slots_.num_rows() * args_.down.k};
  const Scratch<T> wide_rows_{slots_.num_rows() * width_};  // The inputs, and later the outputs.
};

bool SortThenMultiply(const Context& context, const ExpertLayer::Args& args) {
  RequireValidIndices(args);
  const int64_t step = args.ChunkTokens();
  for (int64_t first = 0; first < args.num_tokens; first += step) {
    const ExpertLayer::Args chunk = args.Chunk(first, step);
    DispatchFloat(args.dtype(), [&](auto zero) { LayerRun<decltype(zero)>(context, chunk).Run(); });
  }
  return true;
}

INFINI_OPS_CPU_KERNEL(ExpertLayer, SortThenMultiply, kExpertLayerFeatures);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
