"""The recurrent layers under the names that vLLM and FLA give them."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, silu

from infini import ops
from infini.ops import functional
from tests.support import cases


def test_the_names_of_vllm(device):
    x, weight = torch.randn(8, 6), torch.randn(8, 4)
    expected = conv1d(x, weight[:, None], padding=3, groups=8)[:, :6].to(device)
    x, weight, states = x.to(device), weight.to(device), torch.ones(2, 8, 3, device=device)
    offsets, slots, continues = (torch.tensor(t, device=device) for t in ([0, 5], [1], [False]))
    prompt = functional.causal_conv1d_fn(x[:, :5], weight, None, states, offsets, slots, continues)
    torch.testing.assert_close(prompt, silu(expected[:, :5]))
    step = functional.causal_conv1d_update(x.T[5:], states, weight, conv_state_indices=slots)
    torch.testing.assert_close(step, expected.T[5:])
    assert torch.equal(states[1], x[:, 3:])


def random_tokens(batch, length):
    q, k, v = (torch.randn(batch, length, 2, dim) for dim in (8, 8, 4))
    return {"q": q, "k": k, "v": v, "g": -torch.rand(q.shape[:3]), "beta": torch.rand(q.shape[:3])}


@cases("form, length", [("chunk", 70), ("fused_recurrent", 1)])
@cases("has_state", [False, True])
def test_the_names_of_fla_match_transformers(device, form, length, has_state):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    tokens = random_tokens(3, length)
    if has_state:
        tokens["initial_state"] = torch.randn(3, 2, 8, 4)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    function = getattr(functional, f"{form}_gated_delta_rule")
    actual = function(**{name: x.to(device) for name, x in tokens.items()}, **options)
    expected = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(*tokens.values(), **options)
    torch.testing.assert_close(actual, expected, check_device=False)


def test_packed_sequences_in_numpy():
    tokens, state = random_tokens(2, 5), torch.randn(2, 2, 8, 4)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, final_state = functional.chunk_gated_delta_rule(**tokens, initial_state=state, **options)
    actual = functional.chunk_gated_delta_rule(
        **{name: x.flatten(0, 1)[None].numpy() for name, x in tokens.items()},
        initial_state=state.mT.numpy(),
        state_v_first=True,
        cu_seqlens=torch.tensor([0, 5, 10]).numpy(),
        **options,
    )
    torch.testing.assert_close(actual, (out.flatten(0, 1)[None].numpy(), final_state.mT.numpy()))


@cases("has_state", [False, True])
def test_jax(has_state):
    jax = pytest.importorskip("jax")
    tensors = random_tokens(2, 5)
    if has_state:
        tensors["initial_state"] = torch.randn(2, 2, 8, 4)
    expected = functional.chunk_gated_delta_rule(**tensors, output_final_state=True)
    arrays = {name: jax.device_put(x.numpy(), jax.devices("cpu")[0]) for name, x in tensors.items()}
    actual = functional.chunk_gated_delta_rule(**arrays, output_final_state=True)
    assert all(isinstance(array, jax.Array) for array in actual)
    torch.testing.assert_close([torch.from_numpy(np.array(x)) for x in actual], list(expected))


def test_empty_offsets_are_refused():
    tokens = {name: x.numpy() for name, x in random_tokens(1, 5).items()}
    with pytest.raises(ops.ArgumentError, match="cu_seqlens"):
        functional.chunk_gated_delta_rule(**tokens, cu_seqlens=np.zeros(0, np.int32))


def test_tokens_of_another_length_are_refused():
    with pytest.raises(ops.ArgumentError, match=r"g must have .* got shape \[5, 2, 2\]"):
        functional.chunk_gated_delta_rule(**random_tokens(2, 5) | {"g": torch.zeros(5, 2, 2)})
