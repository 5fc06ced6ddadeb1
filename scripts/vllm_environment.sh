#!/bin/bash
# Makes an environment for the plug-in's tests in FOLDER: vLLM, less what only a GPU or a video needs.
# It sees the packages of PYTHON's environment, torch and infiniops among them, and changes none.
# Usage: PYTHON=... scripts/vllm_environment.sh FOLDER
set -euo pipefail

folder=$1
constraints=$(dirname "$0")/../constraints.txt
site='import sysconfig; print(sysconfig.get_path("purelib"))'
unused='flashinfer|tilelang|quack|humming|tokenspeed|nvidia-|nvtx|fastsafetensors|apache-tvm'
unused+='|torchcodec|torchaudio|PyNvVideoCodec'

"$PYTHON" -m venv --clear --without-pip "$folder"
python=$folder/bin/python
"$PYTHON" -c "$site" > "$("$python" -c "$site")/development.pth"

install() {
  "$python" -m pip --disable-pip-version-check install --quiet --no-compile --no-warn-conflicts \
    --constraint "$constraints" "$@"
}
install --no-deps vllm
"$python" -c 'from importlib import metadata; print(*metadata.requires("vllm"), sep="\n")' |
  grep -vE "^($unused)|extra ==" > "$folder/requirements.txt"
install --requirement "$folder/requirements.txt"
