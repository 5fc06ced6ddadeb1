"""Rewrites the tables in `docs/operators.md` from the operators' records and declarations."""

import re
import sys
from pathlib import Path

from infini.ops import _declarations
from infini.ops._records import ALL_DTYPES, INTEGERS, Record, records

PAGE = Path(__file__).parents[1] / "docs/operators.md"
START = "<!-- From here on, scripts/operator_table.py writes the page. -->\n"
SHORT_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def dtypes(record: Record) -> str:
    names = [SHORT_NAMES.get(name, name) for name in record.dtypes]
    if set(ALL_DTYPES) <= set(record.dtypes):
        names = ["any"]
    elif set(INTEGERS) <= set(names):
        names = [*(name for name in names if name not in INTEGERS), "integers"]
    return "; ".join(filter(None, [", ".join(names), record.dtype_note]))


def summary(name: str) -> str:
    """The first sentence of the operator's comment."""
    paragraph = " ".join(_declarations.native()[name].comment.partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z])", paragraph)[0].replace("|", "\\|")


def label(name: str) -> str:
    if _declarations.native()[name].deprecation:
        return " (deprecated)"
    return " (alias)" if _declarations.is_alias(name) else ""


def table() -> str:
    lines = []
    for family in sorted({record.family for record in records().values()}):
        members = [name for name, record in records().items() if record.family == family]
        about = sys.modules[f"infini.ops._records.{family}"].__doc__
        lines += ["", f"## {family.capitalize()}", "", f"{about}", ""]
        lines += ["| operator | dtypes | what it does |", "| --- | --- | --- |"]
        for name in sorted(members, key=lambda name: (label(name), name)):
            lines.append(f"| `{name}`{label(name)} | {dtypes(records()[name])} | {summary(name)} |")
    return START + "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0] + table())
