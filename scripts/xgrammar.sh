#!/usr/bin/env bash
# Builds the pinned XGrammar from its source package. Its wheels carry no library that another compiler can link.
# Usage: xgrammar.sh SOURCES_DIR    (leaves SOURCES_DIR/xgrammar/{include,lib})
set -euo pipefail

version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
sources=$1
prefix="$sources/xgrammar"
archive="$sources/xgrammar-$version.tar.gz"
patches=("$(dirname "$0")"/../cmake/xgrammar/*.patch)
stamp="$prefix/.built-$version-$(cat "${patches[@]}" | cksum | cut -d' ' -f1)"
[[ -e $stamp ]] && exit 0
mkdir -p "$sources"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [[ ! -f $archive ]]; then
  echo "xgrammar==$version --hash=sha256:$sha256" >"$scratch/requirements.txt"
  python -m pip download --quiet --no-deps --no-binary xgrammar --dest "$sources" \
    --requirement "$scratch/requirements.txt"
fi
if [[ $(cmake -E sha256sum "$archive") != "$sha256 "* ]]; then
  echo "error: $archive is not XGrammar $version; remove it and run make again" >&2 && exit 1
fi

echo "Building XGrammar $version" >&2
tar -xzf "$archive" -C "$scratch" --strip-components 1
for file in "${patches[@]}"; do patch --quiet -d "$scratch" -p1 <"$file"; done
launcher=$(command -v ccache || true)
(
  cd "$scratch"
  # Three large files compile much faster than its many small ones.
  printf '#include "%s"\n' cpp/[a-g]*.cc >first.cc
  printf '#include "%s"\n' cpp/[h-z]*.cc >second.cc
  printf '#include "%s"\n' cpp/{converter_ext,support}/*.cc >third.cc
  # LOG_CUSTOMIZE hands its messages, which quote requests, to src/grammar/matcher.cpp.
  # shellcheck disable=SC2086
  printf '%s\n' first.cc second.cc third.cc | xargs -n 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-2}" \
    $launcher "${CXX:-c++}" -std=c++17 -O2 -fPIC -w -DXGRAMMAR_ENABLE_CPPTRACE=0 -DXGRAMMAR_LOG_CUSTOMIZE=1 \
    -DXGRAMMAR_ENABLE_INTERNAL_CHECK=0 -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include -c
  ar rcs libxgrammar.a ./*.o
)
rm -rf "$prefix" && mkdir -p "$prefix/include" "$prefix/lib"
cp -R "$scratch/include/xgrammar" "$scratch/3rdparty/dlpack/include/dlpack" "$prefix/include"
cp "$scratch/libxgrammar.a" "$prefix/lib"
cp "$scratch/LICENSE" "$prefix"
touch "$stamp"
