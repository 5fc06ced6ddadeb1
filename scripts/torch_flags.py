"""Prints the compiler's flags for the PyTorch backend on one line, and the linker's on the next.

CMake and `python -m infini.ops build-torch` both build with these.
"""

from __future__ import annotations

import argparse
import glob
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
    """The first candidate that has `header`. One may hold a `$VARIABLE` or a `*`."""
    places = [str(candidate) for candidate in candidates if candidate]
    for place in places:
        for root in sorted(glob.glob(os.path.expandvars(place))):
            if Path(root, header).exists():
                return Path(root).resolve()
    raise LookupError(f"the PyTorch backend needs {header} in one of: {', '.join(places)}")


def cuda_like(torch_dir: Path, root: Path) -> Flags:
    libraries = [torch_dir / "lib/libc10_cuda.so", torch_dir / "lib/libtorch_cuda.so"]
    return Flags([root / "include"], [], libraries)


def nvidia(torch_dir: Path, given: Path | None) -> Flags | None:
    if not (torch_dir / "lib/libtorch_cuda.so").exists():
        return None  # This torch serves the CPU only.
    nvcc = shutil.which("nvcc")
    beside_nvcc = nvcc and Path(nvcc).resolve().parents[1]
    roots = (given, "$CUDA_HOME", "$CUDA_PATH", beside_nvcc, "/usr/local/cuda")
    return cuda_like(torch_dir, sdk("include/cuda_runtime.h", *roots))


def iluvatar(torch_dir: Path, given: Path | None) -> Flags:
    root = sdk("include/cuda_runtime.h", given, "$COREX_ROOT", "/usr/local/corex")
    return cuda_like(torch_dir, root)


def metax(torch_dir: Path, given: Path | None) -> Flags:
    root = sdk("include/mcr/mc_runtime.h", given, "$MACA_PATH", "/opt/maca")
    result = cuda_like(torch_dir, root)
    result.includes += [root / "tools/cu-bridge/include", root / "include/mcr"]
    result.defines.append("USE_MACA=1")
    result.libraries.append(root / "lib/libruntime_cu.so")
    return result


def moore(torch_dir: Path, given: Path | None) -> Flags:
    roots = (given, "$MUSA_ROOT", "$MUSA_HOME", "$MUSA_PATH", "/usr/local/musa")
    root, vendor = sdk("include/musa_runtime.h", *roots), package("torch_musa")
    includes = [vendor / "share/generated_cuda_compatible/include", vendor.parent, root / "include"]
    return Flags(includes, [], [vendor / "lib/libmusa_python.so"])


def hygon(torch_dir: Path, given: Path | None) -> Flags:
    roots = [root for root in (given, "$DTK_ROOT", "/opt/dtk") if root]
    toolkits = (f"{root}{folder}" for root in roots for folder in ("", "/cuda", "/cuda/cuda*"))
    return Flags([sdk("include/cuda_runtime.h", *toolkits) / "include"])


def cambricon(torch_dir: Path, given: Path | None) -> Flags:
    root = sdk("include/cnrt.h", given, "$NEUWARE_HOME", "/usr/local/neuware")
    vendor = package("torch_mlu") / "csrc"
    libraries = [vendor / "lib/libtorch_mlu.so", root / "lib64/libcnrt.so"]
    return Flags([vendor, root / "include"], [], libraries)


def ascend(torch_dir: Path, given: Path | None) -> Flags:
    # torch_npu's headers include its own copy of AscendCL's, which the SDK's would clash with.
    vendor = package("torch_npu")
    includes = [vendor / "include", vendor / "include/third_party/acl/inc"]
    return Flags(includes, [], [vendor / "lib/libtorch_npu.so"])


# What `src/torch/<platform>/c10.h` needs.
BRIDGES = {
    bridge.__name__: bridge for bridge in (nvidia, iluvatar, metax, moore, hygon, cambricon, ascend)
}


def flags(platform: str, sdk_root: Path | None) -> Flags:
    torch_dir = package("torch")
    import torch

    if not torch.compiled_with_cxx11_abi():
        raise LookupError(
            f"torch {torch.__version__} has the pre-C++11 ABI, unlike the core; use 2.7 or later"
        )
    libraries = [torch_dir / f"lib/lib{name}.so" for name in ("c10", "torch_cpu", "torch")]
    result = Flags([torch_dir / "include"], [], libraries)
    if platform != "cpu" and (accelerator := BRIDGES[platform](torch_dir, sdk_root)):
        result.includes[:0] = accelerator.includes  # A vendor may replace some of torch's headers.
        result.libraries += accelerator.libraries
        result.defines += [
            *accelerator.defines,
            "INFINI_OPS_WARP_SIZE=0",  # The runtime headers name it; only kernels use it.
            f"INFINI_OPS_C10_HEADER=<torch/{platform}/c10.h>",
            f"INFINI_OPS_C10_PLATFORM=k{platform.capitalize()}",
        ]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--platform",
        default="cpu",
        choices=["cpu", *BRIDGES],
        help="the accelerator of the core's build",
    )
    parser.add_argument("--sdk", type=Path, help="where its SDK is")
    args = parser.parse_args()
    try:
        result = flags(args.platform, args.sdk)
    except LookupError as error:
        sys.exit(str(error))
    print(shlex.join(result.compiler()), shlex.join(result.linker()), sep="\n")


if __name__ == "__main__":
    main()
