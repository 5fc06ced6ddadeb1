"""The turns of `chat`, typed or piped."""

import itertools
import sys
from collections.abc import Iterator
from functools import partial

from infini.ops._commands import CommandError
from infini.ops._commands._session import Session, plain_errors
from infini.ops._commands._terminal import enable_line_editing, read_line, report, show
from infini.ops.runner.checkpoint import Message
from infini.ops.runner.piped_prompt import piped_lines
from infini.ops.runner.prefix_cache import PrefixCache


class _Conversation:
    def __init__(self, session: Session, default_max_tokens: int) -> None:
        self._session, self._default_max_tokens = session, default_max_tokens
        self._cache = PrefixCache(session.model, session.arrays, session.ranks, session.sampling)
        self.history: list[Message] = []

    def encode(self, text: str) -> list[int]:
        messages = [*self._session.system, *self.history, Message(role="user", content=text)]
        return self._session.text.encode(messages, chat=True)

    def reply_to(self, text: str) -> None:
        """If it is interrupted, the history gets what was shown; if that is nothing, no turn."""
        session, context = self._session, self._session.model.config.context
        prompt = self.encode(text)
        if self.history and len(prompt) >= context:
            raise CommandError(
                f"with this message the conversation has {len(prompt)} tokens, which fills the "
                f"model's context of {context}; /clear begins a new one"
            )
        max_tokens, answer = session.max_tokens([prompt]), session.new_answer(prompt)
        generate = partial(self._cache.generate, prompt, max_tokens, session.end_tokens)
        timings = None
        try:
            timings = session.stream(generate, [answer])
        finally:
            if timings or answer.message:
                self.history += [
                    Message(role="user", content=text),
                    Message(role="assistant", content=answer.message),
                ]
        session.note_limit(max_tokens, [answer], self._default_max_tokens)
        reused = self._cache.reused
        report(f"[{reused} cached and {len(prompt) - reused} new tokens {timings}]")


def converse(session: Session, default_max_tokens: int) -> None:
    conversation = _Conversation(session, default_max_tokens)
    conversation.encode("Hello")  # A model that cannot chat fails before its weights are fetched.
    session.load()
    report(f"[{session.placement()}] a context of {session.model.config.context} tokens")
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if is_typed:
        report("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    for text in itertools.chain(session.prompts, _typed_lines() if is_typed else piped_lines()):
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
