"""Prints the compiler's flags for the PyTorch backend on one line, and the linker's on the next.

CMake and `python -m infini.ops build-torch` both build with these.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Flags:
    includes: list[Path] = field(default_factory=list)
    defines: list[str] = field(default_factory=list)
    libraries: list[Path] = field(default_factory=list)

    def compiler(self) -> list[str]:
        return [f"-isystem{path}" for path in self.includes] + [f"-D{d}" for d in self.defines]

    def linker(self) -> list[str]:
        """Keeps every library: loading `libtorch_cuda` is what registers its kernels."""
        folders = dict.fromkeys(path.parent for path in self.libraries)
        return [
            *(flag for path in folders for flag in (f"-L{path}", f"-Wl,-rpath,{path}")),
            "-Wl,--no-as-needed",
            *(f"-l:{path.name}" for path in self.libraries),
            "-Wl,--as-needed",
        ]


def package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise LookupError(f"the PyTorch backend needs the {name} package in {sys.executable}")
    return Path(spec.origin).parent


def sdk(header: str, *candidates: str | Path | None) -> Path:
    """The first candidate that has `header`. One that starts with `$` is a variable's name."""
    for candidate in map(str, filter(None, candidates)):
        root = Path(os.path.expandvars(candidate))
        if (root / header).exists():
            return root
    tried = ", ".join(map(str, filter(None, candidates)))
    raise LookupError(f"the PyTorch backend needs {header} in one of: {tried}")


def cuda_bridge(torch_dir: Path, root: Path) -> Flags:
    libraries = [torch_dir / "lib/libc10_cuda.so", torch_dir / "lib/libtorch_cuda.so"]
    return Flags([root / "include"], [], libraries)


def bridge(platform: str, torch_dir: Path, given: Path | None) -> Flags | None:
    """What `src/torch/<platform>/c10.h` needs; None if this torch serves the CPU only."""
    if platform == "nvidia" and (torch_dir / "lib/libtorch_cuda.so").exists():
        nvcc = shutil.which("nvcc")
        beside_nvcc = nvcc and Path(nvcc).resolve().parents[1]
        roots = (given, "$CUDA_HOME", "$CUDA_PATH", beside_nvcc, "/usr/local/cuda")
        return cuda_bridge(torch_dir, sdk("include/cuda_runtime.h", *roots))
    return None


def flags(platform: str, sdk_root: Path | None) -> Flags:
    torch_dir = package("torch")
    import torch

    if not torch.compiled_with_cxx11_abi():
        raise LookupError(
            f"torch {torch.__version__} has the pre-C++11 ABI, unlike the core; use 2.7 or later"
        )
    libraries = [torch_dir / f"lib/lib{name}.so" for name in ("c10", "torch_cpu", "torch")]
    result = Flags([torch_dir / "include"], [], libraries)
    if accelerator := bridge(platform, torch_dir, sdk_root):
        result.includes += accelerator.includes
        result.libraries += accelerator.libraries
        result.defines += [
            *accelerator.defines,
            f"INFINI_OPS_C10_HEADER=<torch/{platform}/c10.h>",
            f"INFINI_OPS_C10_PLATFORM=k{platform.capitalize()}",
        ]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", default="cpu", help="the accelerator of the core's build")
    parser.add_argument("--sdk", type=Path, help="where its SDK is")
    args = parser.parse_args()
    try:
        result = flags(args.platform, args.sdk)
    except LookupError as error:
        sys.exit(str(error))
    print(shlex.join(result.compiler()), shlex.join(result.linker()), sep="\n")


if __name__ == "__main__":
    main()
