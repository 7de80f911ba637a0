//! Device memory and a runner for GPUs, through wgpu.
