#!/usr/bin/env bash
# Type-checks the library and the program for macOS and Windows. Nothing is linked or run.
# Arguments go to cargo, such as `--no-default-features`. The compiler needs both targets:
#   rustup target add aarch64-apple-darwin x86_64-pc-windows-msvc
set -euo pipefail
cd "$(dirname "$0")/.."

cargo clippy --locked --keep-going -p burnring -p burnring-cli \
  --target aarch64-apple-darwin --target x86_64-pc-windows-msvc "$@" -- -D warnings
