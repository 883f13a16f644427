#!/usr/bin/env bash
# Fetches NVIDIA's nvml.h, which ggml's CUDA back end includes and some installations of the toolkit lack.
# Usage: nvml_header.sh FOLDER
set -euo pipefail

version=13.0.87
sha256=082871368275cf6620fc900f55d8eaf2563b263a38a00a5168e9650bce963ba1
folder=$1
[[ -e $folder/nvml.h ]] && exit 0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The header is the same for every processor.
python -m pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_17_x86_64 --dest "$scratch" \
  --requirement <(echo "nvidia-nvml-dev==$version --hash=sha256:$sha256")
python -m zipfile --extract "$scratch"/*.whl "$scratch"
mkdir -p "$folder"
cp "$scratch"/*.dist-info/licenses/License.txt "$scratch/nvidia/cu13/include/nvml.h" "$folder"
