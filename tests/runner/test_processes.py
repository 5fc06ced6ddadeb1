"""`generate` as a process: imports, signals, pipes, the hub and several ranks."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

from infini.ops._commands import main
from infini.ops.runner.checkpoint import PRESETS
from tests.support.tiny_models import save, tiny_model

GENERATE = [sys.executable, "-m", "infini.ops", "generate"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE_S = 300


@contextmanager
def started(command, stdin=subprocess.DEVNULL, **environment):
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(command, piped=None, **environment):
    stdin = subprocess.DEVNULL if piped is None else subprocess.PIPE
    with started(command, stdin, **environment) as process:
        out, err = process.communicate(piped, timeout=PATIENCE_S)
    return process.returncode, out, err


@pytest.fixture
def endless(tmp_path):
    """Flags for a generation that outlasts the test."""
    small = {"vocab_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 200_000}
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["smollm2-135m"] | small))
    return ["--random-weights", str(tmp_path / "config.json"), "--max-tokens", "190000"]


@pytest.mark.network
def test_default_model_answers_without_pytorch():
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_module('infini.ops', run_name='__main__')"
    )
    flags = ["--prompt", "What is the capital of France?", "--max-tokens", "16"]
    status, out, err = finished([sys.executable, "-c", without_torch, "generate", *flags])
    assert status == 0, err
    assert "Paris" in out
    assert re.search(r"\[cpu, bfloat16\].* [\d.]+ tokens/s\n$", err)


def test_batch_prints_every_answer(endless, capsys):
    flags = ["--max-tokens", "3", "--prompt", "a", "--prompt", "bc", "--batch", "2"]
    assert main(["generate", *endless, *flags]) == 0
    out, err = capsys.readouterr()
    answers = [answer.split() for answer in re.split(r"--- \d of 4 ---", out)]
    assert [len(answer) for answer in answers] == [3] * 4
    assert answers[0] == answers[1] != answers[2] == answers[3]
    assert "6 prompt tokens" in err
    assert "12 generated" in err


def test_model_larger_than_memory(tmp_path, capsys):
    huge = PRESETS["llama-3-8b"] | {"intermediate_size": 2**30}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    assert main(["generate", "--random-weights", str(tmp_path)]) == 1
    assert re.fullmatch(r"error: out of memory: [\d.]+ GB needed .*\n", capsys.readouterr().err)


def test_ctrl_c(endless, device, children_take_ctrl_c):
    with started([*GENERATE, *endless, "--device", str(device)]) as process:
        assert process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, err) == (130, "\ninterrupted\n")


def test_reader_leaves(endless):
    with started([*GENERATE, *endless]) as process:
        assert process.stdout.read(20)
        process.stdout.close()
        assert process.wait(PATIENCE_S) == 141
        assert process.stderr.read() == ""


def test_full_disk(endless):
    with open("/dev/full", "w") as full:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": full, "stderr": subprocess.PIPE}
        result = subprocess.run([*GENERATE, *endless], text=True, timeout=PATIENCE_S, **pipes)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*No space left on device\n", result.stderr)


def test_closed_standard_input(endless):
    status, out, err = finished(["sh", "-c", '"$@" --max-tokens 2 <&-', "sh", *GENERATE, *endless])
    assert (status, len(out.split())) == (0, 2), err


def test_no_network(tmp_path):
    with socket.socket() as hub:  # Bound and not listening, so it refuses every connection.
        hub.bind(("127.0.0.1", 0))
        status, out, err = finished(
            GENERATE,
            HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}",
            HF_HUB_CACHE=str(tmp_path),
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )
    assert (status, out) == (1, "")
    assert re.fullmatch(r"error: HuggingFaceTB/.* cannot be downloaded .* the network\n", err)


@pytest.mark.parametrize(
    ("place", "ranks"),
    [
        ("cpu", "2"),
        pytest.param("cpu", "1", marks=pytest.mark.slow),
        pytest.param("cuda", str(min(torch.cuda.device_count(), 3)), marks=pytest.mark.cuda),
    ],
)
def test_ranks_give_the_tokens_of_one_process(place, ranks, tmp_path, capsys):
    # Three KV heads split unevenly, and the biases must be added once, not once a rank.
    folder = save(tiny_model("llama-biased", tie_word_embeddings=True), tmp_path)
    flags = ["--model", str(folder), "--device", place, "--max-tokens", "32", "--batch", "2"]
    flags += ["--temperature", "0.7", "--seed", "3", "--stop", "\ufffd" * 3]
    prompt = "Only the first rank reads this."
    assert main(["generate", *flags, "--prompt", prompt]) == 0
    alone = capsys.readouterr().out

    launch = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    status, out, err = finished([*launch, *GENERATE[1:], "--tensor-parallel", *flags], prompt)
    assert status == 0, err
    assert out == alone.replace("\r\n", "\n").replace("\r", "\n")


def test_a_dying_rank_ends_the_job(endless):
    # Started by hand, as on two machines, so no launcher steps in to end the survivor.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
    }
    # A thread of gloo's that is left as Python exits aborts the process, but only now and then.
    listing_threads = (
        "import pathlib, sys, time; from infini.ops._commands import main; status = main(); "
        "time.sleep(1); "  # Linux lists a thread for a moment after it has been joined.
        "names = [comm.read_text() for comm in pathlib.Path('/proc/self/task').glob('*/comm')]; "
        "print('threads:', *names, file=sys.stderr); sys.exit(status)"
    )
    flags = [*endless, "--device", "cpu", "--tensor-parallel"]
    command = [sys.executable, "-c", listing_threads, "generate", *flags]
    with ExitStack() as stack:
        first, second = (stack.enter_context(started(command, RANK=r, **group)) for r in "01")
        assert first.stdout.read(20), first.stderr.read()
        second.kill()
        _, err = first.communicate(timeout=PATIENCE_S)
    assert first.returncode == 1, err
    assert "error: lost contact with another rank" in err
    assert "gloo" not in err.split("threads:")[1]
    assert "Traceback" not in err


def test_the_cpu_never_loads_an_installed_pytorch():
    command = "generate --random-weights smollm2-135m --device cpu --max-tokens 2"
    script = (
        f"import sys; from infini.ops._commands import main; main({command.split()}); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
