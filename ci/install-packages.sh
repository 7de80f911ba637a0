#!/usr/bin/env bash
# Installs what the optional tests need: Debian's packages, and below the folder given torchrun, NCCL, the
# newest MPIs, Python's linters with TensorBoard and mdBook, and a Rust for macOS and Windows.
# It needs root and micromamba, and does nothing when all is there.
set -euo pipefail
folder=${1:?usage: install-packages.sh FOLDER}

packages=(
  iproute2 nftables util-linux
  g++ libclang-dev libgloo-dev libopenmpi-dev mpich openmpi-bin procps
  libegl1 libgl1-mesa-dri mesa-vulkan-drivers vulkan-tools vulkan-validationlayers
)
missing=()
for package in "${packages[@]}"; do
  dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing+=("$package")
done
if ((${#missing[@]})); then
  apt-get update --quiet
  DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
fi

from_conda_forge() {
  local prefix=$1 action=create
  shift
  [[ $(cat "$prefix/.complete" 2>/dev/null) != "$*" ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "install-packages.sh: micromamba is needed to install $1, and is not on PATH" >&2
    exit 1
  fi
  [[ ! -d $prefix/conda-meta ]] || action=install
  micromamba "$action" --quiet --yes --prefix "$prefix" --channel conda-forge "$@"
  # The mark is made last, so that an installation that was cut short is done again.
  echo "$*" >"$prefix/.complete"
}

from_conda_forge "$folder/torch" pytorch-cpu=2.14
from_conda_forge "$folder/openmpi5" openmpi=5
from_conda_forge "$folder/mpich5" mpich=5
# NCCL's header and library, the newer C++ runtime that it was built with, and CUDA's assembler
# in whichever version goes with that build of NCCL.
from_conda_forge "$folder/nccl" nccl=2.32 libgcc libstdcxx cuda-nvcc-tools --no-deps
# mypy reads PyTorch's sources, so it needs as new a Python. TensorBoard's gRPC conflicts with PyTorch.
from_conda_forge "$folder/linters" ruff=0.16 mypy=1.20 python=3.13 tensorboard=2.20 mdbook=0.5.2
# A standard library fits only its own compiler. This one links with the system's C compiler.
from_conda_forge "$folder/cross" rust=1.96.0 --no-deps \
  rust-std-{x86_64-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}=1.96.0
