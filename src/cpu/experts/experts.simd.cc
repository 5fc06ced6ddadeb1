#include "primitives/experts/experts.h"

#include <algorithm>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

experts::SoftmaxTerms SoftmaxTermsOf(const float* logits, int size) {
  const auto load = [=](std::int64_t i, int count) {
    return KeepFirst(LoadPartial(logits + i, count), count, -kInfinity);
  };
  Vector maxima = Broadcast(-kInfinity);
  ForEachVector(size, [&](std::int64_t i, int count) { maxima = Max(load(i, count), maxima); });
  const float maximum = ReduceMax(maxima);
  Vector sums{};
  ForEachVector(size, [&](std::int64_t i, int count) { sums += Exp(load(i, count) - maximum); });
  return {maximum, ReduceSum(sums)};
}

// Routes one token after another in the same scratch memory.
class Router {
 public:
  explicit Router(const ExpertRouting::Args& args)
      : args_(args),
        logits_(args.num_experts),
        merits_(args.num_experts),
        groups_(args.num_groups),
        chosen_(args.num_experts),
        scores_(args.top_k) {}

  void Route(std::int64_t token) const {
    for (int i = 0; i < args_.num_experts; ++i) logits_[i] = args_.logits.Real(token, i);
    experts::SoftmaxTerms terms{};
    if (args_.scoring == experts::Scoring::kSoftmax) {
      terms = SoftmaxTermsOf(logits_.data(), args_.num_experts);
    }
    for (int i = 0; i < args_.num_experts; ++i) merits_[i] = args_.Merit(logits_[i], i, terms);
    Choose();

    float best = -kInfinity;
    for (int place = 0; place < args_.top_k; ++place) {
      const float contender = args_.Contender(logits_[IdOf(chosen_[place])]);
      best = contender > best ? contender : best;
    }
    float sum = 0;
    for (int place = 0; place < args_.top_k; ++place) {
      scores_[place] = args_.Weight(logits_[IdOf(chosen_[place])], terms, best);
      sum += scores_[place];
    }
    for (int place = 0; place < args_.top_k; ++place) {
      args_.Store(token, place, static_cast<int>(IdOf(chosen_[place])), scores_[place], sum);
    }
  }

 private:
  void Choose() const {
    const bool drops_groups = args_.kept_groups < args_.num_groups;
    for (int group = 0; group < args_.num_groups; ++group) {
      groups_[group] = KeyOf(drops_groups ? args_.GroupMerit(merits_.data(), group) : 0, group);
    }
    OrderKey* const groups = groups_.data();
    std::nth_element(groups, groups + args_.kept_groups, groups + args_.num_groups);
    const int size = args_.num_experts / args_.num_groups;
    OrderKey* end = chosen_.data();
    for (int kept = 0; kept < args_.kept_groups; ++kept) {
      const int first = static_cast<int>(IdOf(groups[kept])) * size;
      for (int i = first; i < first + size; ++i) *end++ = KeyOf(merits_[i], i);
    }
    std::partial_sort(chosen_.data(), chosen_.data() + args_.top_k, end);
  }

  const ExpertRouting::Args& args_;
  Scratch<float> logits_;
  Scratch<float> merits_;
  Scratch<OrderKey> groups_;
  Scratch<OrderKey> chosen_;  // Best first, and then the other experts of the kept groups.
  Scratch<float> scores_;
};

bool Route(const Context& /*context*/, const ExpertRouting::Args& args) {
  ParallelFor(args.num_tokens, GrainFor(32 * std::int64_t{args.num_experts}),
              [&](std::int64_t begin, std::int64_t end) {
                const Router router(args);
                for (std::int64_t token = begin; token < end; ++token) router.Route(token);
              });
  return true;
}

template <typename T>
void SumTokens(const ExpertSum::Args& args, std::int64_t begin, std::int64_t end) {
  const std::int64_t input_stride = args.input_strides[2];
  const std::int64_t output_stride = args.output_strides[1];
  const T* input = static_cast<const T*>(args.input);
  struct Term {
    const T* values;
    float weight;
  };
  const Scratch<Term> terms(args.top_k);
  for (std::int64_t token = begin; token < end; ++token) {
    std::int64_t num_terms = 0;
    for (std::int64_t k = 0; k < args.top_k; ++k) {
      const std::int64_t row = args.weights ? args.rows[token * args.top_k + k] : k;
      if (row < 0 || (args.ids && !args.IsPresent(args.ids.Id(token, k)))) continue;
      terms[num_terms++] = {input + token * args.input_strides[0] + row * args.input_strides[1],
                            args.weights ? args.weights.Real(token, k) : 1};
    }
    T* output = static_cast<T*>(args.output) + token * args.output_strides[0];
    ForEachVector(args.width, [&](std::int64_t i, int count) {
      Vector sum{};
      for (std::int64_t k = 0; k < num_terms; ++k) {
        const Vector term = LoadStrided(terms[k].values + i * input_stride, input_stride, count);
        sum = Fma(term, Broadcast(terms[k].weight), sum);
      }
      StoreStrided(output + i * output_stride, output_stride, sum, count);
    });
  }
}

bool Sum(const Context& /*context*/, const ExpertSum::Args& args) {
  ParallelFor(args.num_tokens, GrainFor((args.top_k + 1) * args.width),
              [&](std::int64_t begin, std::int64_t end) {
                DispatchFloat(args.dtype,
                              [&](auto x) { SumTokens<decltype(x)>(args, begin, end); });
              });
  return true;
}

bool Align(const Context& /*context*/, const ExpertAlignment::Args& args) {
  const auto expert_at = [&](int position) {
    const std::int64_t id = args.IdAt(position);
    return id >= 0 && args.expert_map ? args.expert_map.Id(id) : id;
  };
  // First each expert's count, then the next free place of its run.
  const Scratch<std::int64_t> next(args.num_experts);
  for (int expert = 0; expert < args.num_experts; ++expert) next[expert] = 0;
  for (int position = 0; position < args.size; ++position) {
    if (const std::int64_t expert = expert_at(position); expert >= 0) ++next[expert];
  }

  std::int64_t block = 0;
  for (int expert = 0; expert < args.num_experts; ++expert) {
    const std::int64_t end = block + CeilDiv<std::int64_t>(next[expert], args.block_size);
    next[expert] = block * args.block_size;
    const std::int64_t id = args.block_map ? args.block_map.Id(expert) : expert;
    for (; block < end; ++block) args.block_experts.SetInteger(block, 0, id < 0 ? -1 : id);
  }
  args.padded_size.SetInteger(0, 0, block * args.block_size);
  for (; block < args.num_blocks; ++block) args.block_experts.SetInteger(block, 0, -1);

  for (std::int64_t i = 0; i < args.sorted_size; ++i) args.sorted.SetInteger(i, 0, args.size);
  for (int position = 0; position < args.size; ++position) {
    const std::int64_t expert = expert_at(position);
    if (expert >= 0) args.sorted.SetInteger(next[expert]++, 0, position);
  }
  return true;
}

INFINI_OPS_CPU_KERNEL(ExpertRouting, Route,
                      Features(kRoutingRules, ExpertRouting::Feature::kGroups));
INFINI_OPS_CPU_KERNEL(ExpertSum, Sum,
                      Features(kFloats, experts::kIdTypes, ExpertSum::Feature::kIds,
                               ExpertSum::Feature::kExpertMap, ExpertSum::Feature::kWeightedRows));
INFINI_OPS_CPU_KERNEL(ExpertAlignment, Align,
                      Features(experts::kIdTypes, ExpertAlignment::Feature::kExpertMap,
                               ExpertAlignment::Feature::kBlockMap));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
