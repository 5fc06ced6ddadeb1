"""The runner's one error."""


class RunnerError(Exception):
    """A checkpoint, prompt or device that cannot be used. The message names the cause."""
