#!/usr/bin/env bash
# Puts helm and promtool in FOLDER/bin, unless they are there or on the PATH.
set -euo pipefail
mkdir -p "$1/bin"
cd "$1"
PATH=$PATH:$PWD/bin

need() { command -v "$2" >/dev/null || { echo "install $1, or $2 to fetch it" >&2; exit 1; }; }

if ! command -v helm >/dev/null; then
  need helm micromamba
  micromamba create -q -y -p "$PWD/conda" --override-channels -c conda-forge kubernetes-helm
  ln -sf ../conda/bin/helm bin/helm
fi

# conda-forge's prometheus has no promtool. Debian's is unpacked, not installed, so it needs no root.
if ! command -v promtool >/dev/null; then
  need promtool apt-get
  rm -rf apt
  mkdir -p apt/lists/partial apt/cache
  cd apt
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
  "${apt[@]}" update
  # Later releases of Debian and Ubuntu give it a package of its own.
  "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
  dpkg-deb -x ./*.deb files
  mv files/usr/bin/promtool ../bin/
  cd ..
  rm -rf apt
fi
