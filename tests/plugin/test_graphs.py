"""The sizes of step that run in CUDA graphs."""

import pytest

from tests.plugin import engine

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not engine.ON_GPU, reason="needs a GPU")]

DECODE_SIZES = [1, 2, 4, 8, 16]
OPTIONS_AND_SIZES = [
    ({}, [*DECODE_SIZES, 32, 64, 96]),
    ({"performance_mode": "interactivity"}, [*range(1, 17), 32, 64, 96]),
    ({"max_cudagraph_capture_size": 16}, DECODE_SIZES),
    ({"cudagraph_capture_sizes": [3, 5]}, [3, 5]),
    ({"compilation_config": {"compile_sizes": [50]}}, DECODE_SIZES),
    ({"enforce_eager": True}, []),
    ({"optimization_level": 0}, []),
]


def capture_sizes(folder):
    engine.prepare_vllm()
    from vllm import EngineArgs

    arguments = (EngineArgs(str(folder), **engine.OPTIONS | each) for each, _ in OPTIONS_AND_SIZES)
    configs = (each.create_engine_config().compilation_config for each in arguments)
    return [(each.cudagraph_capture_sizes, each.max_cudagraph_capture_size) for each in configs]


def test_prompts_get_graphs_unless_the_user_chose_the_sizes(tmp_path):
    engine.save(tmp_path, "llama")
    expected = [(sizes, max(sizes, default=0)) for _, sizes in OPTIONS_AND_SIZES]
    assert engine.submit(capture_sizes, tmp_path).result() == expected
