// A Llama decoder layer on the caller's stream. It runs a sequence twice, all at once and token by
// token from the KV cache, and checks that the two agree.

#include <infini/ops.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "engine.h"

namespace {

namespace ops = infini::ops;
using engine::Array;
using ops::DataType;
using ops::Tensor;

constexpr std::size_t kTokens = 24;
constexpr std::size_t kHeads = 4;
constexpr std::size_t kKvHeads = 2;
constexpr std::size_t kHeadDim = 64;
constexpr std::size_t kHidden = kHeads * kHeadDim;
constexpr std::size_t kQkvWidth = (kHeads + 2 * kKvHeads) * kHeadDim;
constexpr std::size_t kIntermediate = 704;
constexpr double kEps = 1e-5;

Array Random(const Tensor::Shape& shape, float mean, float deviation, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(Tensor(nullptr, shape).numel());
  for (float& value : values) value = normal(generator);
  return Array::From(values, shape, DataType::kFloat32);
}

Array CosSinTable() {
  std::vector<float> table(kTokens * kHeadDim);
  for (std::size_t position = 0; position < kTokens; ++position) {
    for (std::size_t pair = 0; pair < kHeadDim / 2; ++pair) {
      const float frequency = std::pow(10000.0F, -2.0F * static_cast<float>(pair) / kHeadDim);
      const float angle = static_cast<float>(position) * frequency;
      table[position * kHeadDim + pair] = std::cos(angle);
      table[position * kHeadDim + kHeadDim / 2 + pair] = std::sin(angle);
    }
  }
  return Array::From(table, {kTokens, kHeadDim}, DataType::kFloat32);
}

Array Positions() {
  std::vector<std::int64_t> positions(kTokens);
  std::iota(positions.begin(), positions.end(), 0);
  return Array::From(positions, {kTokens}, DataType::kInt64);
}

// Views cost nothing: a `Tensor` is a pointer, a shape and strides.
Tensor Narrow(const Tensor& tensor, int dim, std::size_t first, std::size_t count) {
  Tensor::Shape shape = tensor.shape();
  shape[dim] = count;
  const std::size_t offset_bytes = first * tensor.stride(dim) * tensor.element_size();
  return {static_cast<char*>(tensor.data()) + offset_bytes, shape, tensor.dtype(), tensor.device(),
          tensor.strides()};
}

// `[tokens, heads * head_dim]` as `[1, tokens, heads, head_dim]`.
Tensor ByHead(const Tensor& rows) {
  const Tensor::Shape shape{1, rows.size(0), rows.size(1) / kHeadDim, kHeadDim};
  return {rows.data(), shape, rows.dtype(), rows.device()};
}

class DecoderLayer {
 public:
  // Updates rows `first` to `first + count` of `states` in place, after the rows before them.
  void Forward(const ops::Handle& handle, const Tensor& states, std::size_t first,
               std::size_t count) const {
    const Tensor residual = Narrow(states, 0, first, count);
    const Tensor hidden = Narrow(hidden_, 0, 0, count);
    const Tensor qkv = Narrow(qkv_, 0, 0, count);
    const Tensor attended = Narrow(attended_, 0, 0, count);
    const Tensor gate_up = Narrow(gate_up_, 0, 0, count);
    const Tensor gated = Narrow(gated_, 0, 0, count);

    ops::RmsNorm::Call(handle, residual, attention_norm_, kEps, hidden);
    ops::Linear::Call(handle, hidden, qkv_weight_, std::nullopt, qkv);
    Attend(handle, ByHead(qkv), first, ByHead(attended));
    ops::Linear::Call(handle, attended, output_weight_, std::nullopt, hidden);

    ops::FusedAddRmsNorm::Call(handle, hidden, residual, mlp_norm_, kEps);
    ops::Linear::Call(handle, hidden, gate_up_weight_, std::nullopt, gate_up);
    ops::SiluAndMul::Call(handle, gate_up, gated);
    ops::Linear::Call(handle, gated, down_weight_, std::nullopt, hidden);
    ops::Add::Call(handle, residual, hidden, residual);
  }

 private:
  void Attend(const ops::Handle& handle, const Tensor& qkv, std::size_t first,
              const Tensor& out) const {
    const std::size_t count = qkv.size(1);
    const Tensor query = Narrow(qkv, 2, 0, kHeads);
    const Tensor key = Narrow(qkv, 2, kHeads, kKvHeads);
    const Tensor value = Narrow(qkv, 2, kHeads + kKvHeads, kKvHeads);
    const Tensor positions(static_cast<std::int64_t*>(positions_.data()) + first, {1, count},
                           DataType::kInt64, engine::kDevice);
    ops::RotaryEmbedding::Call(handle, positions, query, key, kHeadDim, cos_sin_, true);

    // Appends `key` and `value` to the caches after `first` tokens, then attends.
    constexpr auto kNone = std::nullopt;
    const std::vector<std::int64_t> no_window{-1, -1};
    ops::FlashAttnWithKvcache::Call(
        handle, query, key_cache_, value_cache_, key, value, /*rotary_cos=*/kNone,
        /*rotary_sin=*/kNone, /*cache_seqlens=*/first, /*cache_batch_idx=*/kNone,
        /*cache_leftpad=*/kNone, /*block_table=*/kNone, /*alibi_slopes=*/kNone,
        /*softmax_scale=*/kNone, /*causal=*/true, no_window, /*softcap=*/0.0,
        /*rotary_interleaved=*/false, /*num_splits=*/0, /*return_softmax_lse=*/false, out,
        /*softmax_lse=*/kNone);
  }

  Array attention_norm_ = Random({kHidden}, 1, 0.1F, 1);
  Array qkv_weight_ = Random({kQkvWidth, kHidden}, 0, 0.05F, 2);
  Array output_weight_ = Random({kHidden, kHidden}, 0, 0.05F, 3);
  Array mlp_norm_ = Random({kHidden}, 1, 0.1F, 4);
  Array gate_up_weight_ = Random({2 * kIntermediate, kHidden}, 0, 0.05F, 5);
  Array down_weight_ = Random({kHidden, kIntermediate}, 0, 0.05F, 6);

  Array cos_sin_ = CosSinTable();
  Array positions_ = Positions();
  Array key_cache_ = Array::Empty({1, kTokens, kKvHeads, kHeadDim});
  Array value_cache_ = Array::Empty({1, kTokens, kKvHeads, kHeadDim});

  Array hidden_ = Array::Empty({kTokens, kHidden});
  Array qkv_ = Array::Empty({kTokens, kQkvWidth});
  Array attended_ = Array::Empty({kTokens, kHidden});
  Array gate_up_ = Array::Empty({kTokens, 2 * kIntermediate});
  Array gated_ = Array::Empty({kTokens, kIntermediate});
};

std::vector<float> Run(const ops::Handle& handle, std::size_t tokens_per_step) {
  const DecoderLayer layer;
  const Array states = Random({kTokens, kHidden}, 0, 1, 7);
  for (std::size_t first = 0; first < kTokens; first += tokens_per_step) {
    layer.Forward(handle, states, first, tokens_per_step);
  }
  // Waits for the stream, and throws if a GPU kernel met an index out of range.
  ops::CheckErrors(engine::kDevice, handle.stream());
  return states.ToFloats();
}

}  // namespace

int main() try {
  const engine::Owner stream = engine::NewStream();
  ops::Handle handle;
  handle.set_stream(stream.get());

  const std::vector<float> prefilled = Run(handle, kTokens);
  const std::vector<float> decoded = Run(handle, 1);
  const bool agree = std::equal(prefilled.begin(), prefilled.end(), decoded.begin(),
                                [](float a, float b) { return std::abs(a - b) < 1e-3F; });
  std::printf("%s: prefill and decode %s; the last value is %.4f\n",
              engine::kDevice.ToString().c_str(), agree ? "agree" : "DIFFER", decoded.back());
  return agree ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
