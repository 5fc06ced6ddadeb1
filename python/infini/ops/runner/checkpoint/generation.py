"""How tokens are chosen: the checkpoint's advice, under the user's flags."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.errors import RunnerError

# Settings of transformers that change the text and that we lack, with the values that are off.
UNIMPLEMENTED: dict[str, object] = {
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
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    "watermarking_config": None,
}
# The same, of filters that always keep the best token, and so do not change greedy text.
UNIMPLEMENTED_FILTERS: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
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
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    token_biases: tuple[tuple[int, float], ...] = ()
    suppressed: frozenset[int] = frozenset()
    suppressed_first: frozenset[int] = frozenset()  # Only as an answer's first token.
    delayed: frozenset[int] = frozenset()  # Suppressed until both of these lengths are reached.
    min_new_tokens: int = 0
    min_length: int = 0  # The prompt included.

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty

    @property
    def has_token_rules(self) -> bool:
        return bool(self.token_biases or self.suppressed or self.suppressed_first or self.delayed)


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
        *,
        min_p: float | None = None,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
    ) -> Sampling:
        """The user's choices, over the checkpoint's. Asking for a filter turns sampling on."""
        advice = self.advice
        if temperature is None:
            samples = advice.flag("do_sample") or (top_k, top_p, min_p) != (None, None, None)
            temperature = advice.number("temperature", 1, zero=True) if samples else 0
        if repetition_penalty is None:
            repetition_penalty = advice.number("repetition_penalty", 1)
        self._refuse(UNIMPLEMENTED)
        greedy = replace(
            self._token_rules(),
            repetition_penalty=repetition_penalty,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
        )
        if temperature == 0:
            return greedy
        self._refuse(UNIMPLEMENTED_FILTERS)
        if min_p is None:
            min_p = advice.number("min_p", 0, zero=True)
            if min_p > 1:
                raise advice.error("min_p", "a number from 0 to 1")
        return replace(
            greedy,
            temperature=temperature,
            top_k=max(advice.count("top_k", 0, minimum=-1), 0) if top_k is None else top_k,
            top_p=advice.number("top_p", 1, zero=True) if top_p is None else top_p,
            min_p=min_p,
            seed=seed,
        )

    def stop_strings(self) -> list[str]:
        value = self.advice.values.get("stop_strings")
        stops = [value] if isinstance(value, str) else self.advice.texts("stop_strings")
        if "" in stops:
            raise self.advice.error("stop_strings", "strings that are not empty")
        return stops

    def _token_rules(self) -> Sampling:
        advice = self.advice
        min_new_tokens = advice.count("min_new_tokens", 0, minimum=0)
        min_length = 0 if advice.has("min_new_tokens") else advice.count("min_length", 0, minimum=0)
        bad_words = {self._only_token("bad_words_ids", ids) for ids in self._list("bad_words_ids")}
        return Sampling(
            token_biases=tuple(map(self._token_bias, self._list("sequence_bias"))),
            suppressed=advice.token_ids("suppress_tokens") | (bad_words - self.end_tokens),
            suppressed_first=advice.token_ids("begin_suppress_tokens"),
            delayed=self.end_tokens if min_new_tokens or min_length else frozenset(),
            min_new_tokens=min_new_tokens,
            min_length=min_length,
        )

    def _list(self, key: str) -> list[object]:
        value = self.advice.values[key] if self.advice.has(key) else []
        if not isinstance(value, list):
            raise self.advice.error(key, "a list")
        return value

    def _token_bias(self, entry: object) -> tuple[int, float]:
        match entry:
            case [ids, int() | float() as bias] if bias == -math.inf or abs(bias) < 1e38:
                return self._only_token("sequence_bias", ids), bias
        raise self.advice.error("sequence_bias", "a list of [[token id], bias]")

    def _only_token(self, key: str, ids: object) -> int:
        match ids:
            case [int(token)] if token >= 0:
                return int(token)
            case [_, _, *_]:
                raise self._unimplemented(key, " for sequences of several tokens")
        raise self.advice.error(key, "made of lists of token ids")

    def _refuse(self, off_values: dict[str, object]) -> None:
        for key, off in off_values.items():
            if self.advice.has(key) and self.advice.values[key] != off:
                raise self._unimplemented(key)

    def _unimplemented(self, key: str, case: str = "") -> RunnerError:
        return RunnerError(
            f"{self.advice.origin}: {key} is {self.advice.values[key]!r:.60}, which is not "
            f"implemented{case}; --ignore-generation-config runs without it"
        )
