// A task is one sequence's strip of channels, which it walks token by token. It keeps the strip's
// weights and last inputs as rows of floats, so it may overwrite `x`.

#include "primitives/recurrent/causal_conv.h"

#include <algorithm>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/base/simd/unzip.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using recurrent::CausalConv;
using recurrent::kMaxConvWidth;
using recurrent::Sequence;

// The weights and inputs of the widest convolution then take about half of a 32 KiB cache.
constexpr int64_t kStripChannels = 256;

template <typename T>
class Strip {
 public:
  explicit Strip(const CausalConv<T>& conv) : conv_(conv) {}

  void MoveTo(int64_t first_channel) {
    first_ = first_channel;
    size_ = std::min(kStripChannels, conv_.channels - first_);
    LoadWeights();
    LoadRow(conv_.bias.data != nullptr ? conv_.bias.At(first_) : nullptr, conv_.bias.strides[0],
            bias_);
  }

  void Run(const Sequence& sequence) {
    if (sequence.length > 0) Convolve(sequence);
    for (int64_t row = sequence.length; row < sequence.rows; ++row) {
      for (int64_t i = 0; i < size_; ++i) *conv_.out.At(sequence.first + row, first_ + i) = T{};
    }
  }

 private:
  // A decode step is mostly this, so the usual dense weights of width 4 are not gathered.
  void LoadWeights() {
    const RankedView<const T, 2>& weight = conv_.weight;
    const bool is_dense = conv_.width == 4 && weight.strides[0] == 4 && weight.strides[1] == 1;
    if (!is_dense || size_ % kLanes != 0) {
      for (int tap = 0; tap < conv_.width; ++tap) {
        LoadRow(weight.At(first_, tap), weight.strides[0], weights_[tap]);
      }
      return;
    }
    for (int64_t i = 0; i < size_; i += kLanes) {
      const T* const source = weight.At(first_ + i);
      const auto [even_low, odd_low] = Unzip(Load(source), Load(source + kLanes));
      const auto [even_high, odd_high] =
          Unzip(Load(source + 2 * kLanes), Load(source + 3 * kLanes));
      const auto [first, third] = Unzip(even_low, even_high);
      const auto [second, fourth] = Unzip(odd_low, odd_high);
      Store(weights_[0] + i, first);
      Store(weights_[1] + i, second);
      Store(weights_[2] + i, third);
      Store(weights_[3] + i, fourth);
    }
  }

  void Convolve(const Sequence& sequence) {
    const int past = conv_.width - 1;
    const bool is_speculating = conv_.batch.is_speculating();
    const auto column = [&](int64_t i) { return conv_.state.At(sequence.state, first_, i); };
    const int64_t stride = conv_.state.strides[1];
    for (int i = 0; i < past; ++i) {
      LoadRow(sequence.has_initial_state ? column(sequence.accepted - 1 + i) : nullptr, stride,
              Input(i));
      if (is_speculating && i > 0) StoreRow(Input(i), column(i - 1), stride);
    }
    for (int64_t token = 0; token < sequence.length; ++token) {
      Step(sequence.first + token, token);
      if (is_speculating) StoreRow(Input(token + past), column(token + past - 1), stride);
    }
    if (is_speculating) return;
    for (int i = 0; i < past; ++i) StoreRow(Input(sequence.length + i), column(i), stride);
  }

  // Computes `row` of `out`, whose oldest input is `Input(oldest)`.
  void Step(int64_t row, int64_t oldest) {
    constexpr int kRowsAhead = 4;  // The hardware does not prefetch from one row to the next.
    const int past = conv_.width - 1;
    const bool has_silu = conv_.has_silu;
    float* inputs[kMaxConvWidth];
    for (int tap = 0; tap < kMaxConvWidth; ++tap) inputs[tap] = Input(oldest + tap);
    const T* const x = conv_.x.At(row, first_);
    T* const out = conv_.out.At(row, first_);
    const int64_t x_stride = conv_.x.strides[1], out_stride = conv_.out.strides[1];
    const int64_t x_ahead = kRowsAhead * conv_.x.strides[0];
    const int64_t out_ahead = kRowsAhead * conv_.out.strides[0];
    ForEachVector(size_, [&](int64_t i, int count) {
      Prefetch(x, x_ahead + i);
      Prefetch(out, out_ahead + i);
      const Vector newest = LoadStrided(x + i * x_stride, x_stride, count);
      Vector sum = Load(bias_ + i);
      for (int tap = 0; tap < past; ++tap) {
        sum = Fma(Load(weights_[tap] + i), Load(inputs[tap] + i), sum);
      }
      sum = Fma(Load(weights_[past] + i), newest, sum);
      Store(inputs[past] + i, newest);
      StoreStrided(out + i * out_stride, out_stride, has_silu ? TimesSigmoid(sum, sum) : sum,
                   count);
    });
  }

  // Of the state followed by the sequence, in a ring.
  float* Input(int64_t position) { return inputs_[position % kMaxConvWidth]; }

  // A null `source` gives zeros.
  void LoadRow(const T* source, int64_t stride, float* row) const {
    ForEachVector(size_, [&](int64_t i, int count) {
      Store(row + i,
            source != nullptr ? LoadStrided(source + i * stride, stride, count) : Vector{});
    });
  }

  void StoreRow(const float* row, T* target, int64_t stride) const {
    ForEachVector(size_, [&](int64_t i, int count) {
      StoreStrided(target + i * stride, stride, Load(row + i), count);
    });
  }

  alignas(kCacheLineBytes) float weights_[kMaxConvWidth][kStripChannels];
  alignas(kCacheLineBytes) float inputs_[kMaxConvWidth][kStripChannels];
  alignas(kCacheLineBytes) float bias_[kStripChannels];
  const CausalConv<T>& conv_;
  int64_t first_ = 0, size_ = 0;
};

template <typename T>
void ConvolveAll(const CausalConv<T>& conv) {
  recurrent::RequireValidIndices(conv.batch);
  const int64_t sequences = conv.batch.count(), strips = CeilDiv(conv.channels, kStripChannels);
  const int64_t rows_of_task = conv.batch.tokens / sequences + conv.width;
  ParallelForBalanced(strips * sequences, GrainFor(rows_of_task * kStripChannels),
                      [&](int64_t begin, int64_t end) {
                        Strip<T> strip(conv);
                        for (int64_t task = begin; task < end; ++task) {
                          const int64_t index = task % sequences;
                          if (task == begin || index == 0) {
                            strip.MoveTo(task / sequences * kStripChannels);
                          }
                          strip.Run(conv.batch.Resolve(index));
                        }
                      });
}

bool ConvolveStrips(const Context& /*context*/, const CausalConv1d::Args& args) {
  DispatchFloat(args.out.dtype(),
                [&](auto zero) { ConvolveAll(CausalConv<decltype(zero)>(args)); });
  return true;
}

INFINI_OPS_CPU_KERNEL(CausalConv1d, ConvolveStrips, Features(kFloats, Activation::kSilu));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
