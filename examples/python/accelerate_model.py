"""Generating with `transformers`, on our kernels."""

import torch
from transformers import pipeline

from infini import ops
from infini.ops.transformers import accelerate

device = "cuda" if ops.Linear.active_implementation_indices("cuda") else "cpu"
chat = pipeline(
    "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16, device=device
)
print(accelerate(chat.model))

question = [{"role": "user", "content": "What is the capital of France?"}]
print(chat(question, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"])
