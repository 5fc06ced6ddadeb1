#!/bin/sh
# Compiles the Ascend runtime header, the composed kernels and the stream bridge against the
# headers in PyPI's torch-npu wheel. The wheel has no aclnn header, so src/composed/ascend/ is left out.
set -eu
python=${PYTHON:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)
work=${1:-$root/build/torch-npu}

version=$("$python" -c 'import torch; print(torch.__version__.partition("+")[0])')
[ -d "$work/torch_npu" ] ||
  "$python" -m pip install --quiet --no-deps --no-compile --target "$work" "torch-npu==$version"
# Only to be found: importing it needs the vendor's SDK.
flags=$(PYTHONPATH=$work TORCH_DEVICE_BACKEND_AUTOLOAD=0 "$python" "$root/scripts/torch_flags.py" \
  --platform ascend)
compiler_flags=$(echo "$flags" | head -n 1)

compile() {
  eval "${CXX:-c++} -std=c++20 -Wall -Wextra -Werror -I'$root/include' -I'$root/src'" \
    "$compiler_flags" '"$@"'
}

for source in "$root"/src/composed/*.cc; do echo "#include \"$source\""; done >"$work/composed.cc"
compile -fsyntax-only '-DINFINI_OPS_COMPOSED_RUNTIME=<runtime/ascend.h>' \
  -DINFINI_OPS_COMPOSED_PLATFORM=kAscend "$work/composed.cc"

# The one file that includes the bridge. Each torch_npu symbol that it uses must be exported.
compile -c -fPIC "$root/src/torch/call.cc" -o "$work/call.o"
nm --undefined-only --format=just-symbols "$work/call.o" | grep -E '_npu' | sort >"$work/used.txt"
nm --dynamic --defined-only --format=just-symbols "$work/torch_npu/lib/libtorch_npu.so" |
  sort >"$work/exported.txt"
grep -q getCurrentNPUStream "$work/used.txt"
if comm -23 "$work/used.txt" "$work/exported.txt" | c++filt | grep .; then
  echo "torch-npu $version does not export these" >&2
  exit 1
fi
echo "The Ascend bridge and runtime header compile against torch-npu $version."
