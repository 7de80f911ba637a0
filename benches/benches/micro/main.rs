//! The parts of a call that need no second process.

mod codec;
mod kernels;
mod planning;

use criterion::{criterion_group, criterion_main};

criterion_group!(all, kernels::reduce, planning::plan, codec::frame_header, codec::command_stream);
criterion_main!(all);
