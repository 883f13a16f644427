#!/usr/bin/env bash
# Builds the pinned ggml with this CPU's vector kernels. conda-forge's build has none.
# Usage: ggml.sh PREFIX SOURCES_DIR [none|cuda|vulkan|metal]
set -euo pipefail

version=0.27.0
sha256=8721e92b96ac5c9526eb928d7e503cadc343ecd020d92146052026a4c49d2a6a
commit=957b4b0
prefix=$1
sources=$2
gpu=${3:-none}
archive="$sources/ggml-$version.tar.gz"
tree="$sources/ggml-$version"
[[ -e $prefix/.built-$version ]] && exit 0
mkdir -p "$sources"

verified() { [[ -f $1 && $(cmake -E sha256sum "$1") == "$sha256 "* ]]; }

from_upstream() {
  # Debian's archive is this same file, so one checksum serves both.
  curl -fsL --connect-timeout 10 -o "$archive" \
    "https://api.github.com/repos/ggml-org/ggml/tarball/v$version" && verified "$archive"
}

from_debian() (
  command -v apt-get >/dev/null || exit 1
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" && mkdir -p lists/partial cache
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') || exit 1
  echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie-backports main" >list
  apt=(-qq -o "Dir::Etc::SourceList=$PWD/list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists"
    -o "Dir::Cache=$PWD/cache")
  apt-get "${apt[@]}" update 2>/dev/null || exit 1
  revision=$(apt-cache "${apt[@]}" showsrc ggml | sed -n "s/^Version: \($version-.*\)/\1/p" | head -n 1)
  apt-get "${apt[@]}" source --download-only "ggml=$revision" >/dev/null 2>&1 || exit 1
  mv "ggml_$version.orig.tar.gz" "$archive" && verified "$archive"
)

if [[ ! -d $tree ]]; then
  if ! verified "$archive" && ! from_upstream && ! from_debian; then
    cat >&2 <<WARNING

WARNING: the source of ggml $version could not be downloaded from GitHub or Debian.
WARNING: workers will use the environment's ggml, which has no vector kernels and is several times slower.
WARNING: put the release archive at $archive and run make again.

WARNING
    [[ $gpu == none ]]
    exit
  fi
  tar -xzf "$archive" -C "$sources"
  mv "$sources/ggml-org-ggml-$commit" "$tree"
fi

options=(-DBUILD_SHARED_LIBS=OFF -DGGML_NATIVE=ON -DGGML_METAL=OFF)
case $gpu in
  none) ;;
  cuda)
    # A stage has one device, so NCCL is of no use, and ggml's package would not link it.
    options+=(-DGGML_CUDA=ON -DGGML_CUDA_GRAPHS=ON -DGGML_CUDA_NCCL=OFF)
    # ggml sets its architectures before CMake would read $CUDAARCHS.
    options+=(${CUDAARCHS:+"-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS"})
    ;;
  vulkan) options+=(-DGGML_VULKAN=ON) ;;
  metal) options+=(-DGGML_METAL=ON) ;;
  *) echo "error: GPU must be cuda, vulkan or metal, not '$gpu'" >&2 && exit 2 ;;
esac
echo "Building ggml $version" >&2
{
  cmake -S "$tree" -B "$prefix.build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" \
    -DCMAKE_INSTALL_LIBDIR=lib -DGGML_OPENMP=OFF -DGGML_LLAMAFILE=ON -DGGML_BLAS=OFF \
    -DGGML_BUILD_TESTS=OFF -DGGML_BUILD_EXAMPLES=OFF "${options[@]}" &&
    cmake --build "$prefix.build" --target install
} >"$prefix.log" 2>&1 || { tail -n 40 "$prefix.log" >&2 && exit 1; }
touch "$prefix/.built-$version"
