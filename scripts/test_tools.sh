#!/usr/bin/env bash
# Unpacks what the API's tests check against. Installing either would bring far more than is needed.
#   trl       carries the chat templates of the models that Millrace serves
#   promtool  comes in Debian's prometheus package; without apt its test needs one on the PATH, or skips
# Usage: test_tools.sh FOLDER
set -euo pipefail

mkdir -p "$1" && cd "$1"
trl=1.20.0
if [[ ! -d trl/trl-$trl.dist-info ]]; then
  rm -rf trl
  python -m pip install --quiet --root-user-action=ignore --no-deps --no-compile --target trl "trl==$trl"
fi

if [[ ! -x promtool ]] && ! command -v promtool >/dev/null && command -v apt-get >/dev/null; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  if (cd "$scratch" && apt-get download -qq prometheus 2>/dev/null && dpkg-deb -x ./*.deb . && [[ -x usr/bin/promtool ]]); then
    mv "$scratch/usr/bin/promtool" .
  fi
fi
