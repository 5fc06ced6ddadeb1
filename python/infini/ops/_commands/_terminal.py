"""Text that goes to a terminal, and lines that are typed at one."""

import contextlib
import sys

# Control characters would move the cursor, or begin escape sequences. C1 has some of those too.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS |= {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def show(text: str) -> None:
    """Prints a model's text. A pipe or a file gets it exactly as it is."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    print(text.translate(_CONTROLS) if is_terminal else text, end="", flush=True)


def report(text: str) -> None:
    """Prints one line to standard error. It may quote a checkpoint."""
    print(text.replace("\n", " ").translate(_CONTROLS), file=sys.stderr)


def enable_line_editing() -> None:
    with contextlib.suppress(ImportError):  # Python may be built without it.
        import readline

        if "libedit" not in (readline.__doc__ or ""):  # That one has another syntax.
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
            readline.parse_and_bind(r'"\e\C-m": "\C-v\C-j"')  # Alt-Enter begins a new line.


def read_line(prompt: str) -> str:
    if sys.stdout is not None and sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers.
    return input()
