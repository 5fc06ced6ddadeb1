// A task is one head of one sequence, or some of its rows if there are more threads than heads. It
// widens a block of tokens, and then takes one tile of the state after another through them, token
// by token. So with an fp32 state, no bit depends on how a sequence is divided into calls.

#include "primitives/recurrent/delta_rule.h"

#include <algorithm>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/recurrent/state_tile.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using recurrent::DeltaRule;
using recurrent::Sequence;

// With heads of 128, a block's queries and keys and one tile fit a 32 KiB cache.
constexpr int64_t kBlockTokens = 12;

template <typename T, typename State>
class HeadWalk {
 public:
  HeadWalk(const DeltaRule<T>& rule, const RankedView<State, 4>& states)
      : rule_(rule),
        states_(states),
        width_(RoundUp(rule.key_dim, kLanes)),
        tiles_(CeilDiv(rule.value_dim, kTileRows) * width_),
        queries_(kBlockTokens * width_),
        keys_(kBlockTokens * width_) {}

  // For rows `[begin, end)` of the state.
  void Run(const Sequence& sequence, int64_t head, int begin, int end) {
    const bool is_speculating = rule_.batch.is_speculating();
    const int64_t block = is_speculating ? 1 : kBlockTokens;
    for (int64_t done = 0; done < sequence.length; done += block) {
      const int64_t first = sequence.first + done, count = std::min(block, sequence.length - done);
      int64_t target = done + count == sequence.length ? sequence.state : recurrent::kNoState;
      if (is_speculating) target = rule_.batch.state_indices.At(sequence.index, done);
      Widen(first, count, head);
      for (int row = begin; row < end; row += kTileRows) {
        // A sequence of one block is done with each tile at once, which then stays in the cache.
        const int place = sequence.length <= block ? 0 : row / kTileRows;
        const StateTile tile(&tiles_[place * width_], rule_.key_dim);
        if (done == 0 && sequence.has_initial_state) tile.Read(RowsOf(sequence.state, head, row));
        if (done == 0 && !sequence.has_initial_state) tile.Clear();
        Walk(tile, first, count, head, row);
        if (target != recurrent::kNoState) tile.Write(RowsOf(target, head, row));
      }
    }
    for (int64_t token = sequence.length; token < sequence.rows; ++token) {
      for (int row = begin; row < end; ++row)
        *rule_.out.At(sequence.first + token, head, row) = T{};
    }
  }

 private:
  StoredRows<State> RowsOf(int64_t state, int64_t head, int row) const {
    return {states_.At(state, head, row), states_.strides[2], states_.strides[3],
            std::min(kTileRows, rule_.value_dim - row)};
  }

  void Widen(int64_t first, int64_t count, int64_t head) {
    for (int64_t i = 0; i < count; ++i) {
      WidenHead(rule_.q, first + i, head / rule_.group, rule_.scale, &queries_[i * width_]);
      WidenHead(rule_.k, first + i, head / rule_.group, 1, &keys_[i * width_]);
      const recurrent::TokenGates gates = rule_.gates.Decode(rule_.gates.Fetch(first + i, head));
      decays_[i] = Exp(Broadcast(gates.log_decay))[0];  // Never a slow denormal.
      betas_[i] = gates.beta;
    }
  }

  void WidenHead(const RankedView<const T, 3>& heads, int64_t token, int64_t head, float scale,
                 float* floats) const {
    Vector squares{};
    ForEachVector(rule_.key_dim, [&](int64_t i, int count) {
      Prefetch(heads.At(token, head, i), kBlockTokens * heads.strides[0]);
      const Vector x = LoadStrided(heads.At(token, head, i), heads.strides[2], count);
      squares = Fma(x, x, squares);
      Store(floats + i, x);
    });
    const float factor = scale * rule_.NormFactor(ReduceSum(squares));
    for (int i = 0; i < width_; i += kLanes) Store(floats + i, Load(floats + i) * factor);
  }

  void Walk(const StateTile& tile, int64_t first, int64_t count, int64_t head, int row) const {
    const int rows = rule_.value_dim - row;
    TileColumn recalled = tile.Recall(keys_.data());
    for (int64_t i = 0; i < count; ++i) {
      TileColumn update;
#pragma GCC unroll 4
      for (int part = 0; part < kTileVectors; ++part) {
        const T* const v = rule_.v.At(first + i, head, row + part * kLanes);
        Prefetch(v, kBlockTokens * rule_.v.strides[0]);
        const Vector value = LoadStrided(v, rule_.v.strides[2], LanesOf(rows, part));
        update.vectors[part] = betas_[i] * (value - decays_[i] * recalled.vectors[part]);
      }
      const float* const next_key = &keys_[std::min(i + 1, count - 1) * width_];
      const StateTile::Products products =
          tile.Advance(decays_[i], update, &keys_[i * width_], &queries_[i * width_], next_key);
      recalled = products.with_next_key;
#pragma GCC unroll 4
      for (int part = 0; part < kTileVectors; ++part) {
        T* const out = rule_.out.At(first + i, head, row + part * kLanes);
        Prefetch(out, kBlockTokens * rule_.out.strides[0]);
        StoreStrided(out, rule_.out.strides[2], products.with_query.vectors[part],
                     LanesOf(rows, part));
      }
    }
  }

  const DeltaRule<T>& rule_;
  const RankedView<State, 4> states_;
  const int width_;
  Scratch<TileColumn> tiles_;
  Scratch<float> queries_, keys_;
  float decays_[kBlockTokens] = {}, betas_[kBlockTokens] = {};
};

template <typename T, typename State>
void WalkAll(const DeltaRule<T>& rule, const RankedView<State, 4>& states) {
  recurrent::RequireValidIndices(rule.batch);
  const int64_t heads = rule.batch.count() * rule.heads;
  if (heads == 0 || rule.value_dim == 0) return;
  const int wanted_parts = static_cast<int>(CeilDiv<int64_t>(MaxThreads(), heads));
  const int part_rows = RoundUp(CeilDiv(rule.value_dim, wanted_parts), kTileRows);
  const int parts = CeilDiv(rule.value_dim, part_rows);
  const int64_t tokens_of_task = CeilDiv(rule.batch.tokens, rule.batch.count());
  const int64_t grain = GrainFor(tokens_of_task * part_rows * rule.key_dim);
  ParallelForDynamic(heads * parts, grain, [&](int64_t begin, int64_t end) {
    HeadWalk<T, State> walk(rule, states);
    for (int64_t task = begin; task < end; ++task) {
      const int row = static_cast<int>(task % parts) * part_rows;
      walk.Run(rule.batch.Resolve(task / parts / rule.heads), task / parts % rule.heads, row,
               std::min(row + part_rows, rule.value_dim));
    }
  });
}

bool DeltaRuleByTiles(const Context& /*context*/, const GatedDeltaRule::Args& args) {
  recurrent::DispatchTypes(args, [&](auto zero, auto state) {
    WalkAll(DeltaRule<decltype(zero)>(args), RankedView<decltype(state), 4>(args.state));
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(GatedDeltaRule, DeltaRuleByTiles,
                      Features(kFloats, recurrent::Feature::kSpeculation));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
