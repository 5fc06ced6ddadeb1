"""An accelerated model is still the user's: whatever is done to it has the effect that it has on a
stock model."""

import contextlib
import copy
import functools
import inspect
import io
import pickletools
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3

from infini import ops
from infini.ops import _core
from infini.ops.transformers import accelerate
from tests.support.tiny_models import random_prompt, tiny_model

SMALL = {"hidden_size": 48, "intermediate_size": 40, "head_dim": 16}
IDS = torch.tensor([random_prompt(7, seed) for seed in range(2)])
LAYER = "model.layers.0"
TARGETS = [
    *(f"{LAYER}.self_attn.{name}_proj" for name in "qkvo"),
    *(f"{LAYER}.self_attn.{name}_norm" for name in "qk"),
    *(f"{LAYER}.mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj", "act_fn")),
    *(f"{LAYER}.{name}_layernorm" for name in ("input", "post_attention")),
    *(f"{LAYER}.self_attn", f"{LAYER}.mlp", LAYER, "model.rotary_emb", "model.norm", "lm_head"),
]

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@functools.cache
def _template(family):
    return tiny_model(family, **SMALL)


def small_model(family="qwen3"):
    return copy.deepcopy(_template(family))


def logits(model, **options):
    """Of a prompt, and of one step on its cache."""
    ids = IDS.to(model.device)
    first = model(ids[:, :-1], **options)
    step = model(ids[:, -1:], past_key_values=first.past_key_values, **options)
    return torch.cat([first.logits, step.logits], dim=1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_differs(actual, other):
    assert (actual - other).abs().max() > 1e-3


def runs_directly(model):
    """Whether every layer is direct calls, which alone use `silu_and_mul`."""
    with mock.patch.object(ops, "silu_and_mul", wraps=ops.silu_and_mul) as calls:
        model(IDS.to(model.device))
    return calls.call_count == len(model.model.layers)


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def ramp(x):
    """Factors that no norm cancels, and that differ between the two halves of a head."""
    if x.is_floating_point():
        return torch.linspace(0.5, 1.5, x.shape[-1], dtype=x.dtype, device=x.device)
    return 2 if x.dtype == torch.int64 else True


class Spy:
    """Keeps the tensors that pass, not copies of them, and alters what it hands on."""

    def __init__(self):
        self.seen = []

    def alter(self, value):
        self.seen += tensors(value)
        altered = tree_map_only(torch.Tensor, lambda x: x * ramp(x), value)
        self.seen += tensors(altered)
        return altered

    def alter_in_place(self, value):
        self.seen += [x.mul_(ramp(x)) for x in tensors(value)]

    def around(self, function):
        @functools.wraps(function)
        def patched(*args, **kwargs):
            return self.alter(function(*args, **kwargs))

        return patched


class Wrapper(nn.Module):
    def __init__(self, inner, spy):
        super().__init__()
        self.inner, self.spy = inner, spy

    def forward(self, *args, **kwargs):
        return self.spy.alter(self.inner(*args, **kwargs))


def hook(model, name, spy):
    return model.get_submodule(name).register_forward_hook(lambda m, i, out: spy.alter(out))


def hook_in_place(model, name, spy):
    module = model.get_submodule(name)
    return module.register_forward_hook(lambda m, i, out: spy.alter_in_place(out))


def pre_hook(model, name, spy):
    module = model.get_submodule(name)
    return module.register_forward_pre_hook(lambda m, *given: spy.alter(given), with_kwargs=True)


def pre_hook_in_place(model, name, spy):
    return model.get_submodule(name).register_forward_pre_hook(
        lambda m, *given: spy.alter_in_place(given), with_kwargs=True
    )


def global_hook(model, name, spy):
    module = model.get_submodule(name)
    return torch_module.register_module_forward_hook(
        lambda each, _, out: spy.alter(out) if each is module else None
    )


def global_pre_hook(model, name, spy):
    # It gets no keywords, which are all that attention gets, so it watches the children too.
    modules = set(model.get_submodule(name).modules())
    return torch_module.register_module_forward_pre_hook(
        lambda each, args: spy.alter_in_place(args) if each in modules else None
    )


def wrap(model, name, spy):
    model.set_submodule(name, Wrapper(model.get_submodule(name), spy))


def patch_instance(model, name, spy):
    module = model.get_submodule(name)
    module.forward = spy.around(module.forward)


def patch_class(model, name, spy):
    cls = type(model.get_submodule(name))
    return mock.patch.object(cls, "forward", spy.around(cls.forward))


def patch_call(model, name, spy):
    cls = type(model.get_submodule(name))
    return mock.patch.object(cls, "__call__", spy.around(cls.__call__))


def subclass(model, name, spy):
    module = model.get_submodule(name)
    cls = type(module)
    module.__class__ = type(cls.__name__, (cls,), {"forward": spy.around(cls.forward)})


def replace(model, name, spy):
    other = copy.deepcopy(_template("qwen3").get_submodule(name)).to(model.device)
    spy.alter_in_place((*other.parameters(), *other.buffers()))
    model.set_submodule(name, nn.Tanh() if name.endswith("act_fn") else other)


CHANGES = [
    *(hook, hook_in_place, pre_hook, pre_hook_in_place, global_hook, global_pre_hook),
    *(wrap, patch_instance, patch_class, patch_call, subclass, replace),
]


def outcome(change, when, device, family="qwen3", run=logits):
    """The logits and all that a spy saw, with `change` made "before" or "after" `accelerate`."""
    model, spy = small_model(family).to(device), Spy()
    if when == "after":
        accelerate(model)
    with change(model, spy=spy) or contextlib.nullcontext():
        if when == "before":
            accelerate(model)
        return run(model), spy.seen


def assert_same_effect(change, device, family="qwen3", run=logits):
    expected = outcome(change, "never", device, family, run)
    assert_differs(expected[0].cpu(), run(_template(family)))
    assert_close(outcome(change, "before", device, family, run), expected)
    assert_close(outcome(change, "after", device, family, run), expected)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module(change, name, device):
    assert_same_effect(functools.partial(change, name=name), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TARGETS if not name.endswith("_norm")])
@pytest.mark.parametrize("change", [hook, hook_in_place, pre_hook_in_place, wrap, patch_class])
@pytest.mark.parametrize("family", ["llama-biased", "mistral", "qwen2"])
def test_a_change_to_a_module_of_another_family(family, change, name, device):
    assert_same_effect(functools.partial(change, name=name), device, family)


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2"])
def test_a_projection_that_no_norm_follows_keeps_its_output(family, name, device):
    assert_same_effect(functools.partial(hook, name=f"{LAYER}.self_attn.{name}"), device, family)


@pytest.mark.parametrize("name", ["model.rotary_emb", LAYER])
def test_angles_changed_in_place_in_inference_mode(name, device):
    change = pre_hook_in_place if name == LAYER else hook_in_place
    run = torch.inference_mode()(logits)
    assert_same_effect(functools.partial(change, name=name), device, run=run)


@pytest.mark.parametrize(
    "owner, name",
    [
        (modeling_qwen3, "apply_rotary_pos_emb"),
        (modeling_qwen3, "rotate_half"),
        (nn.functional, "linear"),
        (nn.functional, "silu"),
        (nn.functional, "scaled_dot_product_attention"),
        (transformers.DynamicCache, "update"),
        (DynamicLayer, "update"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_patched_function(owner, name, device):
    def patch(model, spy):
        return mock.patch.object(owner, name, spy.around(getattr(owner, name)))

    assert_same_effect(patch, device)


def test_a_function_mode(device):
    class AlterLinear(torch.overrides.TorchFunctionMode):
        def __init__(self, model, spy):
            self.spy = spy

        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            return self.spy.alter(out) if function is nn.functional.linear else out

    assert_same_effect(AlterLinear, device)


def test_another_function_registered_as_sdpa(device):
    def register(model, spy):
        patched = spy.around(ALL_ATTENTION_FUNCTIONS["sdpa"])
        return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=patched)

    assert_same_effect(register, device)


def test_a_patched_cache():
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        cache.update = Spy().around(cache.update)
        return model(IDS, past_key_values=cache).logits

    model = small_model()
    expected = run(model)
    assert_differs(expected, model(IDS).logits)
    accelerate(model)
    assert_close(run(model), expected)


def borrow_a_forward(model, spy):
    mlp = model.model.layers[0].mlp
    mlp.up_proj.forward = mlp.gate_proj.forward


def use_a_function_as_activation(model, spy):
    mlp = model.model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = torch.tanh


def put_one_kind_in_place_of_another(model, spy):
    layer = model.model.layers[0]
    layer.mlp = layer.input_layernorm


def broadcast_an_output(model, spy):
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda m, i, out: out[:1])


class Negated(torch.Tensor):
    """A weight with arithmetic of its own, as a quantized one has."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return -function(args[0], args[1].as_subclass(torch.Tensor), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def subclass_a_weight(model, spy):
    linear = model.model.layers[0].mlp.up_proj
    linear.weight = nn.Parameter(linear.weight.data.as_subclass(Negated))


def prune_a_weight(model, spy):
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)


def use_tensors_as_weights(model, spy):
    first, second = model.model.layers
    for module in (first.mlp.up_proj, second.input_layernorm):
        weight = module.weight.flip(0)
        del module.weight
        module.weight = weight


def narrow_one_layer(model, spy):
    layer = model.model.layers[1]
    attention, mlp = layer.self_attn, layer.mlp
    for name in ("q_proj", "k_proj", "v_proj"):
        weight = getattr(attention, name).weight
        weight.data = weight[: len(weight) // 3].clone()
    attention.o_proj.weight.data = attention.o_proj.weight[:, :32].clone()
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight.data = linear.weight[:32].clone()
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, :32].clone()


def share_a_layer_by_shallow_copy(model, spy):
    first = model.model.layers[0]
    second = model.model.layers[1] = copy.copy(first)
    second._modules = first._modules | {"self_attn": copy.copy(first.self_attn)}
    second.self_attn.layer_idx = 1


@pytest.mark.parametrize(
    "change",
    [
        borrow_a_forward,
        use_a_function_as_activation,
        put_one_kind_in_place_of_another,
        broadcast_an_output,
        subclass_a_weight,
        prune_a_weight,
        use_tensors_as_weights,
        narrow_one_layer,
        share_a_layer_by_shallow_copy,
    ],
)
def test_other_surgery(change, device):
    assert_same_effect(change, device)


def test_a_module_that_the_stock_code_does_not_call_is_not_called():
    model = small_model("llama3")
    expected = logits(model)
    model.model.layers[0].self_attn.q_norm = modeling_qwen3.Qwen3RMSNorm(16)
    accelerate(model)
    assert_close(logits(model), expected)
    with torch.enable_grad():
        assert_close(logits(model), expected)


@pytest.mark.parametrize(
    "change, name",
    [
        (pre_hook_in_place, LAYER),
        (hook_in_place, f"{LAYER}.self_attn.k_norm"),
        pytest.param(pre_hook_in_place, f"{LAYER}.self_attn", marks=pytest.mark.slow),
        pytest.param(hook_in_place, "model.rotary_emb", marks=pytest.mark.slow),
        pytest.param(patch_class, "model.rotary_emb", marks=pytest.mark.slow),
        pytest.param(patch_class, f"{LAYER}.self_attn.k_norm", marks=pytest.mark.slow),
    ],
)
def test_a_change_under_compile(change, name):
    def run(model):
        # With padding, eager and compiled code both make a mask for the spy to see.
        return model(IDS, attention_mask=torch.ones_like(IDS).triu(), use_cache=False).logits

    def run_compiled(model):
        torch.compiler.reset()
        return run(torch.compile(model, fullgraph=True, backend="eager"))

    change = functools.partial(change, name=name)
    expected = outcome(change, "never", "cpu", run=run)
    assert_close(outcome(change, "after", "cpu", run=run_compiled), expected)


def test_layers_compiled_one_by_one():
    model = small_model()
    expected = model(IDS).logits
    accelerate(model)
    torch.compiler.reset()
    calls = []

    def record(graph, _):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=record)
    assert_close(model(IDS, use_cache=False).logits, expected)
    assert "infini.silu_and_mul" in calls


def test_threads_that_share_angles_share_no_temporaries():
    model = small_model()
    accelerate(model)
    layer, x = model.model.layers[0], torch.randn(2, 1, 48)
    angles = model.model.rotary_emb(x, torch.tensor([[3]]))
    run = torch.no_grad()(functools.partial(layer, position_embeddings=angles))
    cache = mock.Mock()
    with ThreadPoolExecutor(1) as pool:

        def run_another_meanwhile(key, value, index):
            pool.submit(run, -x).result()
            return key.repeat(1, 1, 2, 1).cumsum(2), value.repeat(1, 1, 2, 1).cumsum(2)

        cache.update = run_another_meanwhile
        expected = small_model().model.layers[0](
            x, position_embeddings=tuple(angles), past_key_values=cache
        )
        assert_close(run(x, past_key_values=cache), expected)


@pytest.mark.cuda
def test_a_captured_layer_reads_angles_that_are_refilled():
    stock, model = small_model().cuda(), small_model().cuda()
    accelerate(model)
    x = torch.randn(1, 5, 48, device="cuda")
    positions = torch.arange(5, device="cuda")[None]
    angles, later = model.model.rotary_emb(x, positions), stock.model.rotary_emb(x, 3 * positions)
    layer, graph, stream = model.model.layers[0], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layer(x, position_embeddings=angles)
    with torch.cuda.graph(graph, stream=stream):
        out = layer(x, position_embeddings=angles)
    for old, new in zip(angles, later, strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(out, stock.model.layers[0](x, position_embeddings=later))


def test_layers_are_direct_again_once_a_change_is_gone():
    model = small_model()
    accelerate(model)
    for change in (hook, global_pre_hook, patch_class, patch_call):
        with change(model, f"{LAYER}.mlp.act_fn", Spy()):
            assert not runs_directly(model)
        assert runs_directly(model)
    with torch.inference_mode(), torch.device("cpu"):
        assert runs_directly(model)


def test_a_patch_is_reported_and_outlives_undo():
    model = small_model()
    with patch_class(model, "model.norm", Spy()), accelerate(model) as acceleration:
        assert acceleration.skipped["model.norm"] == "Qwen3RMSNorm.forward is patched"

    stock = small_model()
    patch_instance(stock, LAYER, Spy())
    with accelerate(model):
        patch_instance(model, LAYER, Spy())
    assert_close(logits(model), logits(stock))


def test_signatures_are_unchanged():
    model = small_model()
    expected = [inspect.signature(module.forward) for module in model.modules()]
    accelerate(model)
    assert [inspect.signature(module.forward) for module in model.modules()] == expected


@pytest.mark.parametrize(
    "weights, norms",
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2],
    ids=str,
)
def test_autocast_that_converts(weights, norms, device):
    model = small_model().to(device, weights)
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.to(norms)
    with torch.autocast(device, torch.bfloat16):
        expected = logits(model)
        accelerate(model)
        actual = logits(model)
    # Only a product of bf16 by bf16 needs no conversion, so only there may ours round otherwise.
    atol = 2**-6 if weights == torch.bfloat16 else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def test_autocast_with_nothing_to_convert_keeps_layers_direct():
    model = small_model().bfloat16()
    accelerate(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert runs_directly(model)


def test_a_model_moved_out_of_our_reach():
    stock, model = small_model().double(), small_model()
    accelerate(model)
    assert torch.equal(logits(model.double()), logits(stock))
    assert model.float().to("meta").model.layers[0].mlp(torch.empty(3, 48, device="meta")).is_meta


def test_attention_dropout():
    def run(model):
        torch.manual_seed(0)
        return logits(model)

    model = tiny_model("qwen3", attention_dropout=0.5, **SMALL).train()
    expected = run(model)
    accelerate(model)
    assert_close(run(model), expected)


def test_generate_batch(device, monkeypatch):
    # Without `psutil`, `transformers` finds no free memory on a CPU.
    monkeypatch.setattr(
        "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown",
        lambda: (torch.device(device), 2**30, 0, 0),
    )

    def run(model):
        outputs = model.generate_batch(
            [random_prompt(9), random_prompt(4, 1)],
            transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32),
            progress_bar=False,
        )
        return [outputs[name].generated_tokens for name in sorted(outputs)]

    model = small_model().to(device)
    expected = run(model)
    assert [len(tokens) for tokens in expected] == [4, 4]
    accelerate(model)
    assert run(model) == expected
    assert runs_directly(model)


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "infini"])
def test_each_attention_is_direct_and_can_give_its_weights(implementation, device):
    stock, model, ids = small_model().to(device), small_model().to(device), IDS.to(device)
    stock.set_attn_implementation("eager")
    accelerate(model)
    model.set_attn_implementation(implementation)
    assert runs_directly(model)
    assert_close(logits(model), logits(stock))
    assert_close(model(ids, is_causal=False).logits, stock(ids, is_causal=False).logits)
    actual, expected = (each(ids, output_attentions=True) for each in (model, stock))
    assert len(expected.attentions) == 2
    assert_close((actual.logits, actual.attentions), (expected.logits, expected.attentions))


def test_models_that_share_a_config_are_independent():
    config = copy.deepcopy(_template("qwen3").config)
    first, second = (transformers.Qwen3ForCausalLM(config).eval() for _ in range(2))
    settings, expected = dict(vars(config)), logits(second)
    with accelerate(first):
        assert vars(config) == settings
        assert _core.kernels_run_by(lambda: second(IDS)) == []
        accelerate(second)
    assert first.config is second.config is config
    assert runs_directly(second)
    assert_close(logits(second), expected)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    with zipfile.ZipFile(file) as archive:
        words = [str(word) for _, word, _ in pickletools.genops(archive.read("archive/data.pkl"))]
    assert not [word for word in words if "infini" in word]
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_a_saved_model_is_a_stock_one():
    model = small_model()
    expected = logits(model)
    attributes = [set(vars(module)) for module in model.modules()]
    accelerate(model)
    loaded = saved(model)
    assert [set(vars(module)) for module in loaded.modules()] == attributes
    assert torch.equal(logits(loaded), expected)
    assert not accelerate(loaded).skipped
    assert runs_directly(model)
    assert type(saved(model.model.rotary_emb(torch.ones(1, 3, 48), IDS[:1, :3]))) is tuple


def test_a_saved_model_keeps_a_patch_around_our_forward():
    model = small_model()
    accelerate(model)
    model.model.norm.forward = functools.partial(model.model.norm.forward)
    assert_close(logits(saved(model)), logits(model))


def test_a_data_parallel_replica_runs_on_its_own_weights():
    model = small_model()
    accelerate(model)
    replica = model.lm_head._replicate_for_data_parallel()
    replica.weight, replica.bias = -model.lm_head.weight, None
    x = torch.randn(3, 48)
    assert_close(replica(x), -model.lm_head(x))


def test_a_deep_copy_stays_accelerated():
    model = small_model()
    with accelerate(model):
        twin = copy.deepcopy(model)
        nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.ReLU())
        assert_close(logits(copy.deepcopy(model)), logits(model))
    assert runs_directly(twin)
    assert torch.equal(logits(saved(twin)), logits(_template("qwen3")))


@pytest.mark.parametrize("name", ["mlp.act_fn", "mlp.up_proj", "self_attn.v_proj"])
def test_a_forward_replaced_after_compiling_is_called(name):
    stock, model = small_model(), small_model()
    accelerate(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(IDS, use_cache=False)
    for each in (stock, model):
        module = each.model.layers[0].get_submodule(name)
        module.forward = lambda x, forward=module.forward: 3 * forward(x)
    assert_close(compiled(IDS, use_cache=False).logits, stock(IDS).logits)
