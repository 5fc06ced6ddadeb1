// Operators that exist only in slot 16: vLLM's quantized experts, under vLLM's parameter names.

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "core/schema.h"
#include "torch/boxing.h"
#include "torch/linked/provider_call.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

struct VllmOperator {
  std::string_view schema;
  const char* provider;
  void (*check)(const Arguments& arguments);  // vLLM trusts the shapes of what it writes to.
  // What the provider calls our `out`. If nothing, it returns the result.
  std::string_view out_name = {};
};

class VllmOverload final : public Overload {
 public:
  explicit VllmOverload(const VllmOperator& op) : op_(op) {}

  bool IsAvailable(Device::Type platform) const override {
    return HasTorchKernel(op_.provider, platform);
  }

  void Call(const Context& context, const Arguments& arguments) const override {
    op_.check(arguments);
    if (context.check_only) return;
    ProviderCall call(op_.provider);
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const Parameter& parameter = arguments.schema().parameters[i];
      const std::string_view name = parameter.name == "out" ? op_.out_name : parameter.name;
      if (parameter.type != Parameter::Type::kTensor) {
        const bool is_default =
            parameter.has_default() &&
            arguments.at(i).scalar().real == parameter.default_value.scalar().real;
        call.Set(name, ToIValue(arguments, i, {}), is_default);
      } else if (!parameter.is_mutable) {
        call.Read(name, arguments[parameter.name]);
      } else if (!name.empty()) {
        call.Write(name, arguments[parameter.name]);
      }
    }
    const torch::jit::Stack results = call.Run();
    if (arguments.Has("out") && op_.out_name.empty()) {
      RequireFits("out", arguments["out"], results.at(0).toTensor());
      Store(results.at(0).toTensor(), arguments["out"]);
    }
  }

 private:
  const VllmOperator& op_;
};

std::size_t PositiveSize(const Arguments& arguments, std::string_view name) {
  const std::int64_t size = arguments[name];
  Require(size > 0 && size <= INT32_MAX, name, " must be in [1, 2^31), got ", size);
  return static_cast<std::size_t>(size);
}

void RequireInt32(const Arguments& arguments, std::string_view name, const Tensor::Shape& shape) {
  if (const std::optional<Tensor> tensor = arguments[name]) {
    RequireDataType(name, *tensor, {DataType::kInt32});
    RequireShape(name, *tensor, shape);
  }
}

void CheckCutlassData(const Arguments& arguments) {
  const Tensor topk_ids = arguments["topk_ids"];
  RequireRank("topk_ids", topk_ids, 2);
  RequireDataType("topk_ids", topk_ids, {DataType::kInt32});
  const std::size_t experts = PositiveSize(arguments, "num_experts");
  RequireInt32(arguments, "expert_offsets", {experts + 1});
  RequireInt32(arguments, "problem_sizes1", {experts, std::size_t{3}});
  RequireInt32(arguments, "problem_sizes2", {experts, std::size_t{3}});
  RequireInt32(arguments, "input_permutation", {topk_ids.numel()});
  RequireInt32(arguments, "output_permutation", {topk_ids.numel()});
  RequireInt32(arguments, "blockscale_offsets", {experts + 1});
}

void CheckWna16Gemm(const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const Tensor weight = arguments["b_qweight"];
  const Tensor output = arguments["output"];
  RequireRank("input", input, 2);
  RequireRank("b_qweight", weight, 3);
  RequireSameDataType("output", output, "input", input);
  // One row for each token and choice, however they are split over the leading dimensions.
  const std::size_t rows = input.size(0) * PositiveSize(arguments, "top_k");
  Require(output.ndim() > 0 && output.size(-1) == weight.size(1) &&
              output.numel() == rows * weight.size(1),
          "output must have ", rows, " rows of ", weight.size(1), " elements, got ", output);
}

void CheckMarlinGemm(const Arguments& arguments) {
  const std::uint64_t tokens = arguments["size_m"];
  RequireShape("out", arguments["out"],
               {tokens * PositiveSize(arguments, "top_k"), PositiveSize(arguments, "size_n")});
  const Tensor a = arguments["a"];
  if (a.element_size() > 1) RequireSameDataType("out", arguments["out"], "a", a);
}

// Marlin packs tiles of 16 rows, and `32 / num_bits` weights to an element.
void CheckRepack(const Arguments& arguments) {
  const std::int64_t bits = arguments["num_bits"];
  Require(bits == 4 || bits == 8, "num_bits must be 4 or 8, got ", bits);
  const std::size_t columns =
      PositiveSize(arguments, "size_n") * static_cast<std::size_t>(bits) / 2;
  RequireShape("out", arguments["out"], {PositiveSize(arguments, "size_k") / 16, columns});
}

constexpr VllmOperator kVllmOperators[] = {
    {R"schema(get_cutlass_moe_mm_data(Tensor topk_ids, int num_experts, int n, int k,
         bool is_gated=True, Tensor(a!) expert_offsets, Tensor(b!) problem_sizes1,
         Tensor(c!) problem_sizes2, Tensor(d!) input_permutation, Tensor(e!) output_permutation,
         Tensor(f!)? blockscale_offsets) -> ())schema",
     "_C::get_cutlass_moe_mm_data", CheckCutlassData},
    {R"schema(get_cutlass_moe_mm_data(Tensor topk_ids, int num_experts, int n, int k,
         bool is_gated=True, Tensor(a!) expert_offsets, Tensor(b!) problem_sizes1,
         Tensor(c!) problem_sizes2, Tensor(d!) input_permutation,
         Tensor(e!) output_permutation) -> ())schema",
     "_C::get_cutlass_moe_mm_data", CheckCutlassData},
    {R"schema(moe_wna16_gemm(Tensor input, Tensor b_qweight, Tensor b_scales, Tensor? b_qzeros,
         Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids,
         Tensor num_tokens_post_pad, int top_k, int BLOCK_SIZE_M, int BLOCK_SIZE_N,
         int BLOCK_SIZE_K, int bit, Tensor(a!) output) -> ())schema",
     "_moe_C::moe_wna16_gemm", CheckWna16Gemm},
    {R"schema(moe_wna16_marlin_gemm(Tensor a, Tensor b_q_weight, Tensor? b_bias_or_none,
         Tensor b_scales, Tensor? a_scales, Tensor? global_scale, Tensor? b_zeros_or_none,
         Tensor? g_idx_or_none, Tensor? perm_or_none, Tensor(b!) workspace, Tensor sorted_token_ids,
         Tensor expert_ids, Tensor num_tokens_past_padded, Tensor topk_weights, int moe_block_size,
         int top_k, bool mul_topk_weights, int b_type_id, int size_m, int size_n, int size_k,
         bool is_full_k=True, bool use_atomic_add, bool use_fp32_reduce, bool is_zp_float,
         int thread_k=-1, int thread_n=-1, int blocks_per_sm=-1, Tensor(a!) out) -> ())schema",
     "_moe_C::moe_wna16_marlin_gemm", CheckMarlinGemm, "c_or_none"},
    {R"schema(awq_marlin_repack(Tensor b_q_weight, int size_k, int size_n, int num_bits,
         bool is_a_8bit=False, Tensor(a!) out) -> ())schema",
     "_C::awq_marlin_repack", CheckRepack},
    {R"schema(gptq_marlin_repack(Tensor b_q_weight, Tensor perm, int size_k, int size_n,
         int num_bits, bool is_a_8bit=False, Tensor(a!) out) -> ())schema",
     "_C::gptq_marlin_repack", CheckRepack},
};

[[maybe_unused]] const bool kQuantizedLinked = [] {
  for (const VllmOperator& op : kVllmOperators)
    AddOverload(op.schema, kLinkedSlot, new VllmOverload(op));
  return true;
}();

}  // namespace
}  // namespace infini::ops::torch_backend
