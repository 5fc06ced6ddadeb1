"""The turns of `chat`, typed or piped."""

import itertools
import sys
from collections.abc import Iterator
from functools import partial

from infini.ops._commands import CommandError
from infini.ops._commands._terminal import enable_line_editing, read_line, report, show
from infini.ops._commands._text_generator import TextGenerator, plain_errors
from infini.ops.runner.checkpoint import Message
from infini.ops.runner.piped_prompt import piped_lines
from infini.ops.runner.prefix_cache import PrefixCache


class _Conversation:
    def __init__(self, generator: TextGenerator, default_max_tokens: int) -> None:
        self._generator, self._default_max_tokens = generator, default_max_tokens
        self._cache = PrefixCache(
            generator.model, generator.arrays, generator.ranks, generator.sampling
        )
        self.history: list[Message] = []

    def encode(self, text: str) -> list[int]:
        messages = [*self._generator.system, *self.history, Message(role="user", content=text)]
        return self._generator.text.encode(messages, chat=True)

    def reply_to(self, text: str) -> None:
        """If it is interrupted, the history gets what was shown; if that is nothing, no turn."""
        generator, context = self._generator, self._generator.model.config.context
        prompt = self.encode(text)
        if self.history and len(prompt) >= context:
            raise CommandError(
                f"with this message the conversation has {len(prompt)} tokens, which fills the "
                f"model's context of {context}; /clear begins a new one"
            )
        max_tokens, answer = generator.max_tokens([prompt]), generator.new_answer(prompt)
        generate = partial(self._cache.generate, prompt, max_tokens, generator.end_tokens)
        timings = None
        try:
            timings = generator.stream(generate, [answer])
        finally:
            if timings or answer.message:
                self.history += [
                    Message(role="user", content=text),
                    Message(role="assistant", content=answer.message),
                ]
        generator.note_limit(max_tokens, [answer], self._default_max_tokens)
        reused = self._cache.reused
        report(f"[{reused} cached and {len(prompt) - reused} new tokens {timings}]")


def converse(generator: TextGenerator, default_max_tokens: int) -> None:
    conversation = _Conversation(generator, default_max_tokens)
    conversation.encode("Hello")  # A model that cannot chat fails before its weights are fetched.
    generator.load()
    report(f"[{generator.placement()}] a context of {generator.model.config.context} tokens")
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if is_typed:
        report("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    for text in itertools.chain(generator.prompts, _typed_lines() if is_typed else piped_lines()):
        match text.strip():
            case "":
                pass
            case "/exit":
                return
            case "/clear":
                conversation.history.clear()
                report("[the conversation is forgotten]")
            case _ if is_typed:
                _reply_and_carry_on(conversation, text)
            case _:
                conversation.reply_to(text)


def _reply_and_carry_on(conversation: _Conversation, text: str) -> None:
    try:
        with plain_errors():
            conversation.reply_to(text)
    except KeyboardInterrupt:
        show("\n")
        report("[stopped]")
    except CommandError as error:
        report(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    enable_line_editing()
    while True:
        try:
            report("")
            yield read_line("> ")
        except KeyboardInterrupt:
            report("")
            report("[Ctrl-D leaves]")
        except UnicodeDecodeError as error:
            report(f"error: the message is not {error.encoding} text")
        except EOFError:
            report("")
            return
