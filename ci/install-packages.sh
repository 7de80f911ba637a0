#!/usr/bin/env bash
# Installs what the optional tests need: Debian's packages, and torchrun in the folder given.
# It needs root and micromamba, and does nothing when all is there.
set -euo pipefail
torch=${1:?usage: install-packages.sh FOLDER_FOR_TORCH}

missing=()
for package in iproute2 libopenmpi-dev mpich openmpi-bin util-linux; do
  dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing+=("$package")
done
if ((${#missing[@]})); then
  apt-get update --quiet
  DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
fi

# The mark is made last, so that an installation that was cut short is done again.
if [[ ! -e $torch/.complete ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "install-packages.sh: micromamba is needed to install torchrun, and is not on PATH" >&2
    exit 1
  fi
  action=create
  [[ ! -d $torch/conda-meta ]] || action=install
  micromamba "$action" --quiet --yes --prefix "$torch" --channel conda-forge pytorch-cpu=2.14
  touch "$torch/.complete"
fi
