"""How tokens are chosen: the checkpoint's advice, under the user's flags."""

from __future__ import annotations

from dataclasses import dataclass, field

from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.errors import RunnerError

# Settings of transformers that change the text and that we lack, with the values that are off.
UNIMPLEMENTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
# The same, of filters that always keep the best token, and so do not change greedy text.
UNIMPLEMENTED_FILTERS: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class GenerationConfig:
    end_tokens: frozenset[int] = frozenset()
    advice: Settings = field(default_factory=lambda: Settings("", {}))

    @staticmethod
    def parse(advice: Settings, config: Settings) -> GenerationConfig:
        end_tokens = advice.token_ids("eos_token_id") | config.token_ids("eos_token_id")
        return GenerationConfig(end_tokens, advice)

    def sampling(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None,
        seed: int,
    ) -> Sampling:
        """The user's choices, over the checkpoint's. Asking for a filter turns sampling on."""
        advice = self.advice
        if temperature is None:
            samples = advice.flag("do_sample") or top_k is not None or top_p is not None
            temperature = advice.number("temperature", 1, zero=True) if samples else 0
        if repetition_penalty is None:
            repetition_penalty = advice.number("repetition_penalty", 1)
        self._refuse(UNIMPLEMENTED)
        if temperature == 0:
            return Sampling(repetition_penalty=repetition_penalty)
        self._refuse(UNIMPLEMENTED_FILTERS)
        return Sampling(
            temperature,
            max(advice.count("top_k", 0, minimum=-1), 0) if top_k is None else top_k,
            advice.number("top_p", 1, zero=True) if top_p is None else top_p,
            repetition_penalty,
            seed,
        )

    def _refuse(self, off_values: dict[str, object]) -> None:
        for key, off in off_values.items():
            if self.advice.has(key) and (value := self.advice.values[key]) != off:
                raise RunnerError(
                    f"{self.advice.origin}: {key} is {value!r:.60}, which is not implemented; "
                    "--ignore-generation-config runs without it"
                )
