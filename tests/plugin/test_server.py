"""`vllm serve` with SmolLM2, as a user runs it, and the `openai` client."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import engines

pytestmark = pytest.mark.network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12
# The last two are longer than a chunk of 64 tokens, and share their first pages.
STORY = "Once there was a miller who had three sons, a mill, a donkey and a cat. " * 8
QUESTIONS = [
    "What is the capital of France?",
    "Write a line of Python that prints 42.",
    f"{STORY}What did he have?",
    f"{STORY}Who was he?",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening_addresses(server):
    return {
        connection.laddr.ip
        for process in (server, *server.children(recursive=True))
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


@contextlib.contextmanager
def serving(log, executor, *flags):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=512"]
    command += ["--max-num-batched-tokens=64", "--max-num-seqs=8"]
    command += [f"--kv-cache-memory-bytes={1 << 27}"]
    command += [f"--distributed-executor-backend={engines.__name__}.loopback.{executor}"]
    environment = os.environ | {
        "INFINI_OPS_VLLM": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # The default, which `engine.py` turns off.
    }
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with log.open("w") as file:
        server = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield client
        addresses = listening_addresses(server)
        assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()
        server.wait()


def stream(client, question):
    """The ids of the answer's tokens, and the pieces of its text."""
    chunks = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=NEW_TOKENS,
        stream=True,
        extra_body={"return_token_ids": True},
    )
    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices for token in getattr(choice, "token_ids", None) or []]
    return tokens, [choice.delta.content for choice in choices if choice.delta.content]


@pytest.fixture(scope="module")
def expected():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
        answers.append(tokens[0, prompt["input_ids"].shape[1] :].tolist())
    return answers


@pytest.mark.parametrize(
    ("executor", "flags"),
    [
        pytest.param("OneProcess", ["--enforce-eager"], id="eager"),
        pytest.param("Processes", [], id="defaults", marks=pytest.mark.slow),
    ],
)
def test_concurrent_streams_have_transformers_tokens(tmp_path, expected, executor, flags):
    log = tmp_path / "log"
    with serving(log, executor, *flags) as client, ThreadPoolExecutor(len(QUESTIONS)) as pool:
        answers = list(pool.map(lambda question: stream(client, question), QUESTIONS))
        again = stream(client, QUESTIONS[-1])  # From the prefix cache.
    assert [tokens for tokens, _ in (*answers, again)] == [*expected, expected[-1]]
    pieces = answers[0][1]
    assert len(pieces) > 1 and "Paris" in "".join(pieces)
    assert "infiniops runs: activations, attention, cache writes" in log.read_text()
