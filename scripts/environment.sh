#!/usr/bin/env bash
# Installs a conda environment file (and a pip requirements file) into a prefix, once per content.
# Usage: environment.sh PREFIX ENVIRONMENT_YML [REQUIREMENTS_TXT]
set -euo pipefail

prefix=$1
spec=$2
requirements=${3:-}
stamp="$prefix/.installed-$(cat "${@:2}" | cksum | cut -d' ' -f1)"
[[ -e $stamp ]] && exit 0

download_micromamba() {
  local platform
  case "$(uname -s)-$(uname -m)" in
    Linux-x86_64) platform=linux-64 ;;
    Linux-aarch64) platform=linux-aarch64 ;;
    Darwin-arm64) platform=osx-arm64 ;;
    Darwin-x86_64) platform=osx-64 ;;
    *) echo "error: micromamba has no build for $(uname -sm)" >&2 && return 1 ;;
  esac
  mkdir -p "$(dirname "$1")"
  if ! curl -fL --retry 3 -o "$1.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform"; then
    echo "error: could not download micromamba; install micromamba, mamba or conda and try again" >&2
    return 1
  fi
  chmod +x "$1.part" && mv "$1.part" "$1"
}

tool=$(command -v micromamba || command -v mamba || command -v conda || true)
if [[ -z $tool ]]; then
  tool="$(dirname "$prefix")/tools/micromamba"
  [[ -x $tool ]] || download_micromamba "$tool"
fi

# Package lists on the command line mean the same to all three tools; their `env` commands differ.
read -r -a packages <<<"$(sed -n '/^dependencies:/,$ s/^  - \([^ #]*\).*/\1/p' "$spec" | tr '\n' ' ')"
verb=create
[[ -d $prefix/conda-meta ]] && verb=install
echo "Installing $spec into $prefix" >&2
"$tool" "$verb" --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}" \
  >"$prefix.log" 2>&1 || { tail -n 40 "$prefix.log" >&2 && exit 1; }
if [[ -n $requirements ]]; then
  PATH="$prefix/bin:$PATH" "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore \
    --requirement "$requirements"
fi
touch "$stamp"
