"""The log line that says which parts of a model are ours. Layers add to it as they are built."""

from vllm.logger import init_logger

# Under this name it follows vLLM's logging settings.
_LOGGER = init_logger("vllm.infiniops")

_ours: set[str] = set()
_theirs: set[str] = set()


def ours(*parts: str) -> None:
    _ours.update(parts)


def theirs(part: str, reason: str) -> None:
    _theirs.add(f"{part} ({reason})")


def line() -> str:
    kept = ", ".join([*sorted(_theirs), "all else"])
    return f"infiniops runs: {', '.join(sorted(_ours))}. vLLM runs: {kept}."


def log() -> None:
    _LOGGER.info_once("%s", line())
