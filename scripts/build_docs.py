"""Builds the site: the guides, the operator reference, and Doxygen's C++ reference.

Usage: `python scripts/build_docs.py build/site`. Any warning fails the build.
"""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import get_overloads

from infini.ops import _declarations, functional
from infini.ops._declarations import Declaration

ROOT = Path(__file__).parents[1]
MKDOCS = {
    "site_name": "infiniops",
    "use_directory_urls": False,  # So that the site also works from a folder.
    # Code is coloured at build time, so the pages load nothing from elsewhere.
    "theme": {"name": "readthedocs", "highlightjs": False},
    "markdown_extensions": ["admonition", {"codehilite": {"noclasses": True, "guess_lang": False}}],
    "extra_css": ["style.css"],
    "validation": {"omitted_files": "warn", "unrecognized_links": "warn", "anchors": "warn"},
}
# The theme's page is too narrow for 100 columns of code, and its tables do not wrap.
STYLE = """
.wy-nav-content { max-width: 1000px; }
.wy-table-responsive table td { white-space: normal; }
"""


def run(command: list[str], input: str = "") -> None:
    if shutil.which(command[0]) is None:
        sys.exit(f"the docs need {command[0]}, which is not installed")
    if subprocess.run(command, input=input, text=True, cwd=ROOT).returncode:
        sys.exit("the docs have warnings or errors; see above")


def signature_block(signatures: Iterable[str]) -> str:
    """Long signatures get a line for each parameter."""
    lines = []
    for signature in signatures:
        name, _, rest = signature.partition("(")
        inside, _, result = rest.rpartition(")")
        parameters = "".join(f"    {p},\n" for p in re.split(r", (?=\w+:|\*)", inside))
        lines.append(signature if len(signature) <= 80 else f"{name}(\n{parameters}){result}")
    return "```text\n" + "\n".join(lines) + "\n```"


def operator_section(declaration: Declaration) -> str:
    name, class_name = declaration.name, _declarations.class_name(declaration.name)
    parameters = [parameter for schema in declaration.schemas for parameter in schema.parameters]
    written = dict.fromkeys(f"`{p.name}`" for p in parameters if p.is_mutable)
    notice = declaration.deprecation and f'!!! warning "Deprecated"\n    {declaration.deprecation}'
    return "\n\n".join(
        [
            f"## {name}",
            notice,
            signature_block(declaration.signatures()),
            re.sub(r"\\deprecated.*?(\n\n|\Z)", "", declaration.comment, flags=re.DOTALL),
            f"Writes {', '.join(written)}. "
            f"C++: [`{class_name}`](cpp/structinfini_1_1ops_1_1{class_name}.html).",
        ]
    )


def operators_page(title: str, introduction: str, *, deprecated: bool) -> str:
    declarations = sorted(_declarations.native().values())
    sections = [operator_section(d) for d in declarations if bool(d.deprecation) == deprecated]
    return "\n\n".join([f"# {title}", introduction, *sections])


def written_signature(function: Callable[..., object]) -> str:
    """From the source, where an array's type is still called `Array`."""
    node = ast.parse(inspect.getsource(function)).body[0]
    assert isinstance(node, ast.FunctionDef) and node.returns
    parameters = ast.unparse(node.args).replace("=", " = ")
    return f"{node.name}({parameters}) -> {ast.unparse(node.returns)}"


def functional_page() -> str:
    sections = ["# Functional", functional.__doc__ or ""]
    for name in vars(functional)["__all__"]:
        function = getattr(functional, name)
        signature = signature_block(map(written_signature, get_overloads(function) or [function]))
        sections += [f"## {name}", signature, inspect.getdoc(function) or ""]
    return "\n\n".join(sections)


def write_reference(folder: Path) -> list[dict[str, str]]:
    """Returns its entries for the site's menu."""
    folder.mkdir()
    calling = (
        "Each is `infini.ops.<name>` and `torch.ops.infini.<name>`. The first also takes the "
        "keywords `stream`, `implementation_index` and `workspace`. A type with `?` may be `None`."
    )
    migration = "The [migration guide](../docs/migration.md) shows the replacement of each."
    pages = {
        "operators.md": operators_page("Operators", calling, deprecated=False),
        "functional.md": functional_page(),
        "deprecated.md": operators_page("Deprecated operators", migration, deprecated=True),
    }
    for name, text in pages.items():
        (folder / name).write_text(text, encoding="utf-8")
    settings = (ROOT / "docs/Doxyfile").read_text() + f'HTML_OUTPUT = "{folder / "cpp"}"\n'
    run(["doxygen", "-"], settings)
    return [
        *({text.partition("\n")[0].lstrip("# "): f"reference/{n}"} for n, text in pages.items()),
        {"C++": "reference/cpp/annotated.html"},
        {"Deprecated in C++": "reference/cpp/deprecated.html"},
    ]


def main(site: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        # The pages keep their places in the repository, so the links between them hold.
        pages = Path(temporary, "pages")
        shutil.copytree(ROOT / "docs", pages / "docs", ignore=shutil.ignore_patterns("Doxyfile"))
        for file in [*ROOT.glob("*.md"), ROOT / "LICENSE"]:
            shutil.copy(file, pages)
        (pages / "style.css").write_text(STYLE)
        # In the order of the README's table. A page that it lacks is a warning.
        guides = re.findall(
            r"^\| \[.*\]\((.*\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE
        )
        menu = [
            {"Home": "README.md"},
            {"Guides": guides},
            {"Reference": write_reference(pages / "reference")},
        ]
        config = Path(temporary, "mkdocs.yml")
        places = {"docs_dir": str(pages), "site_dir": str(site.resolve())}
        config.write_text(json.dumps(MKDOCS | places | {"nav": menu}))
        run([sys.executable, "-m", "mkdocs", "build", "--strict", "-f", str(config)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
