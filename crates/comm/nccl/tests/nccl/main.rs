//! The NCCL backend on the double in `tests/double`, and on the real library as far as that goes
//! without a card.
//!
//! With `nccl` and `cuda-nvcc-tools` from conda-forge:
//!
//! ```text
//! BURNRING_TEST_NCCL=$CONDA_PREFIX cargo test -p burnring-nccl -p burnring-cuda
//! ```
//!
//! - The double checks the suite for cards, the order of calls, the check at the start, errors,
//!   deadlines, dead and frozen ranks, `shrink`, overlapping groups and CUDA buffers.
//! - Every signature is compared with cudarc's at compile time. The real `nccl.h` (2.32 in CI)
//!   checks signatures, enum values and the layout of the config.
//! - The real library checks symbols, the version, that it listens on loopback, and that its error
//!   is passed on. NVIDIA's `ptxas` checks that burnring's kernels assemble.
//! - All that lies above NCCL, such as events, turns, messages, the watchdog and the trainer, is
//!   tested on the test kit's simulated card, with 2 to 4 processes.
//!
//! The feature `cuda` has been compiled and linked, with NVRTC in place of LLVM, and never run. So
//! its way to Burn's stream, which goes through CubeCL's internals and pins their version, is
//! untested. Its way from Burn's tensors to CubeCL's is the wgpu backend's, which is tested.

#![cfg(target_os = "linux")]

mod buffers;
mod calls;
mod failures;
mod framework;
mod harness;
mod loading;
mod real;
