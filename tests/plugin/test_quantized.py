"""Quantized linear layers: each format layer by layer, and then whole engines."""

import os
import re

import numpy as np
import pytest
import torch

from tests.plugin import engine, test_latent
from tests.plugin import quantized_checkpoints as formats
from tests.plugin import quantized_layers as layers
from tests.plugin.quantized_checkpoints import CHECKPOINTS
from tests.runner.quantized_checkpoints import all_but, rewrite

pytestmark = pytest.mark.slow
cpu_only = pytest.mark.skipif(engine.ON_GPU, reason="for the CPU")

# On a GPU, stock vLLM has only Marlin for these, which is slow to start.
FOR_MARLIN = [name for name in CHECKPOINTS if re.search("fp4|fp8-a16", name)]
OTHERS = [name for name in CHECKPOINTS if name not in FOR_MARLIN]
W8A8 = [name for name, checkpoint in CHECKPOINTS.items() if checkpoint.rounds_activations]
# By default the CPU packs fp8 weights and leaves the activations in floats.
FP8_ACTIVATIONS = {"VLLM_DISABLED_KERNELS": "InfiniPackedFp8W8A8Kernel"}
# A rounding to bf16 is off by 0.2% on average, and one to fp8 by 2.7%. The latter may happen to the
# activations, and to a weight that has none yet or that vLLM gives the scale of its neighbour.
IN_16_BITS, IN_8_BITS = 0.01, 0.05
ROUNDED_LOGITS = 0.25  # After eight products in a row that round their inputs to 8 bits.


def error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


def write(root, names, **options):
    """The jobs that load these checkpoints, and the model that each should equal."""
    models = {name: CHECKPOINTS[name].write(root / name) for name in names}
    return {
        name: (root / name, dict(CHECKPOINTS[name].options) | options) for name in names
    }, models


def faults(name, result, model, tolerance):
    if isinstance(result, str):
        yield result
        return
    if not re.search(rf"\b{CHECKPOINTS[name].codes}\b", engine.our_parts(result.report)):
        yield result.report
    for part, layer in result.layers.items():
        expected = layers.expected(model, part)
        if not (off := error(layer.outputs, expected.outputs)) < tolerance:
            yield f"{part} is off by {off}"
        if part == "lm_head":
            continue
        if not (off := error(layer.weight, expected.weight)) < tolerance:
            yield f"the weight of {part} reads off by {off}"
        bits = 8 if "8" in CHECKPOINTS[name].codes else 4
        if layer.size_bytes > 1.25 * expected.size_bytes * bits / 16:
            yield f"{part} holds {layer.size_bytes} bytes"


def assert_right(results, models, tolerance=None):
    found = [
        f"{name}: {fault}"
        for name, model in models.items()
        for fault in faults(name, results[name], model, tolerance or tolerance_of(name))
    ]
    assert not found, "\n".join(found)


def tolerance_of(name):
    return IN_8_BITS if CHECKPOINTS[name].rounds_activations else IN_16_BITS


@pytest.mark.parametrize("names", [OTHERS, FOR_MARLIN], ids=["most", "marlin"])
def test_each_format(tmp_path, names):
    jobs, models = write(tmp_path, names)
    if engine.ON_GPU:
        backend = {"linear_backend": "marlin" if names is FOR_MARLIN else "auto"}
        stock_jobs = {name: (path, options | backend) for name, (path, options) in jobs.items()}
        switches = {"VLLM_TEST_FORCE_FP8_MARLIN": str(int(names is FOR_MARLIN))}
        switches["VLLM_USE_DEEP_GEMM"] = "0"  # It would compile each shape.
        stock = engine.submit(layers.run, stock_jobs, switches, ours=False)
    dummies = {
        f"dummy {name}": (folder, options | {"load_format": "dummy"})
        for name, (folder, options) in jobs.items()
    }
    results = engine.submit(layers.run, jobs | dummies, {}).result()

    assert_right(results, models)
    for name in dummies:
        assert not isinstance(results[name], str), results[name]
        assert all(np.isfinite(each.outputs).all() for each in results[name].layers.values()), name
    if engine.ON_GPU:
        assert_layers_like_stock(results, stock.result())


def assert_layers_like_stock(results, stock):
    found = [f"{name}: {result}" for name, result in stock.items() if isinstance(result, str)]
    for name, result in stock.items():
        for part, layer in ({} if isinstance(result, str) else result.layers).items():
            if not (off := error(results[name].layers[part].outputs, layer.outputs)) < IN_16_BITS:
                found.append(f"{name}: {part} is off by {off}")
    assert not found, "\n".join(found)


@cpu_only
def test_fp8_activations(tmp_path):
    jobs, models = write(tmp_path, [name for name in W8A8 if "fp8" in name])
    results = engine.submit(layers.run, jobs, FP8_ACTIVATIONS).result()
    assert_right(results, models)
    assert all("fp8 W8A8" in result.report for result in results.values())


@cpu_only
def test_fp32_models_round_only_the_scales_of_integers(tmp_path):
    names = ["w4a16-zeros-act-order-head", "int8-dynamic", "int8-static", "fp8-rows", "mxfp4"]
    jobs, models = write(tmp_path, names, dtype="float32")
    assert_right(engine.submit(layers.run, jobs, {}).result(), models, tolerance=2**-11)


@cpu_only
def test_refusals_and_a_named_backend(tmp_path):
    ordered = CHECKPOINTS["gptq-act-order-head"]

    def one_group(n, k):
        return formats.edited(ordered.encode, g_idx=torch.zeros(k, dtype=torch.int32))(n, k)

    def packed(**weights):
        config = formats.compressed("pack-quantized", formats.INT4 | weights)
        return CHECKPOINTS["w4a16"]._replace(config=config)

    cases = {
        "g_idx must give each group 128 columns": (ordered._replace(encode=one_group), {}),
        "of 4 or 8 bits, got uint2b2": (packed(num_bits=2), {}),
        "a multiple of 32, got 16": (packed(group_size=16), {}),
        "--linear-backend=marlin was requested": (packed(), {"linear_backend": "marlin"}),
    }
    jobs = {}
    for i, (message, (checkpoint, options)) in enumerate(cases.items()):
        checkpoint.write(tmp_path / str(i))
        jobs[message] = tmp_path / str(i), options
    for message, result in engine.submit(layers.run, jobs, {}).result().items():
        assert message in result


def _answer_and_code(folder, **options):
    from torch._inductor.utils import run_and_get_code

    os.environ |= FP8_ACTIVATIONS | {"VLLM_DISABLE_COMPILE_CACHE": "1"}
    return run_and_get_code(engine.answer, folder, dtype="bfloat16", **options)


def launches(code):
    """What one of Inductor's modules runs: operators, and kernels or copies of its own."""
    call = code[code.index("def call(") :].partition("\ndef ")[0]
    own = r"cpp_fused\w*|triton_\w+|extern_kernels\.\w+|copy_\w*(?=\()"
    statements = re.sub(r"#.*|assert_\w+\(.*", "", call)
    return [
        one or other for one, other in re.findall(rf"torch\.ops\.\w+\.(\w+)|({own})", statements)
    ]


def compiled(folder, **options):
    """A run, and the launches of each piece into which vLLM cut the model."""
    run, codes = engine.submit(_answer_and_code, folder, **options).result()
    return run, [" ".join(launches(code)) for code in codes]


def assert_like_eager(run, folder, **options):
    """To quantize within a norm or a gate changes no bit."""
    eager, _ = compiled(folder, enforce_eager=True, **options)
    for ours, theirs in zip(run.answers, eager.answers, strict=True):
        np.testing.assert_array_equal(ours.logits, theirs.logits)


# From one layer's attention to that of the next.
PACKED_LAYER = "quantized_linear fused_add_rms_norm quantized_linear quantized_linear "
PACKED_LAYER += "fused_add_rms_norm quantized_linear infini_rotate_and_cache"
SCALED_LAYER = "scaled_quant cutlass_scaled_mm rms_norm_quant cutlass_scaled_mm act_and_mul_quant "
SCALED_LAYER += "cutlass_scaled_mm rms_norm_quant cutlass_scaled_mm infini_rotate_and_cache"


@pytest.mark.parametrize("name", ["w4a16", "fp8-rows", "fp8-blocks", "int8-static"])
def test_a_compiled_layer_runs_only_our_kernels(tmp_path, name):
    model = CHECKPOINTS[name].write(tmp_path)
    stock = engine.submit(engine.answer, tmp_path, ours=False) if engine.ON_GPU else None
    run, pieces = compiled(tmp_path)
    assert (SCALED_LAYER if name in W8A8 else PACKED_LAYER) in pieces, "\n".join(pieces)
    engine.assert_like_transformers(run, model, ROUNDED_LOGITS if name in W8A8 else 0.05)
    if stock is None:
        if name in W8A8:
            assert_like_eager(run, tmp_path)
    elif name in W8A8:  # The engines round differently, and soon choose different tokens.
        for ours, theirs in zip(run.answers, stock.result().answers, strict=True):
            assert error(ours.logits[0], theirs.logits[0]) < ROUNDED_LOGITS
    else:
        engine.assert_like_stock(run, stock.result())


@cpu_only
def test_gemma_s_norms_and_gate_quantize_too(tmp_path):
    engine.save(tmp_path, "gemma")
    run, pieces = compiled(tmp_path, quantization="fp8")
    assert any(piece.replace(" add ", " ") == SCALED_LAYER for piece in pieces), "\n".join(pieces)
    assert_like_eager(run, tmp_path, quantization="fp8")


def test_latent_attention_reads_a_packed_projection(tmp_path):
    config, encode, *_ = CHECKPOINTS["w4a16"]
    model = rewrite(tmp_path, test_latent.save(tmp_path), config, all_but(encode))
    run = engine.submit(engine.answer, tmp_path, enforce_eager=True, **test_latent.OPTIONS).result()
    engine.assert_like_transformers(run, model, 0.1 if engine.ON_GPU else 1e-4)


@cpu_only
def test_two_ranks(tmp_path):
    """A layer for each way in which scales are split, and a head that has act-order."""
    names = ["w4a16-zeros-act-order-head", "w4a16", "w8a16", "fp8-a16", "fp8-blocks", "nvfp4-a16"]
    model = formats.write_mixed(tmp_path, names)
    run = engine.compare(tmp_path, model, enforce_eager=True, tensor_parallel_size=2)
    assert all(f"{codes} products" in run.report for codes in ("int4", "int8", "fp8", "nvfp4"))
