//! The checks that time something. They fail on a wrong result, and never on a slow one.
//!
//! - `collectives` (wgpu, NCCL): all-reduce, all-gather and reduce-scatter of f32 tensors from 1
//!   KiB to 64 MiB, beside PyTorch on the same NCCL. The target for the ratio of times is 1.05 from
//!   1 MiB, and 1.00 below.
//! - `step` (wgpu, CUDA): a trainer's step with AdamW on one rank, for transformers of 3 and 43
//!   million parameters, beside a loop in plain Burn that reads each loss and one that reads
//!   nothing. The target is 1.02.
//! - `finetune-speed` (wgpu, CUDA, NCCL): a step of a random model of SmolLM2-135M's shape under
//!   FSDP, with 1,024 tokens on each rank and no recomputation, beside `transformers` under
//!   PyTorch's FSDP with the same weights, tokens and precision. It takes 3 rounds of 12 steps, of
//!   which the first 2 are not timed, on one rank on each adapter and on several on NCCL. It also
//!   prints the most GPU memory that each side's allocator had reserved on a rank, and fails if the
//!   first losses differ by 2%.
//! - `routes` (wgpu): an all-reduce of 64 MiB by each route, beside `into_data`, `all_reduce` and
//!   `from_data`.
//!
//! The contenders take turns for 21 rounds. A time is the slowest rank's, for a batch of calls or
//! steps until the GPU has done them. A ratio is the median of the rounds' ratios, and is printed
//! with its quartiles and with `met` or `MISSED`.
//!
//! No target is judged on a software adapter or in an unoptimised build, where the models are tiny.
//! On wgpu, PyTorch's collectives run on Gloo with tensors on the CPU, which is no measure either.
//! Without PyTorch, burnring is timed alone. No time has been measured on a real GPU.

pub(crate) mod collectives;
mod copies;
pub(crate) mod finetune;
pub(crate) mod routes;
pub(crate) mod step;

use std::time::Instant;

use anyhow::Result;
use burn::tensor::Device;
use burnring::{ProcessGroup, ReduceOp, device};
use clap::value_parser;

use crate::report::{MET, MISSED};

const IS_OPTIMISED: bool = !cfg!(debug_assertions);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many ranks time collectives [default: 2, or on NCCL one for each card]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub(crate) ranks: Option<u16>,

    /// The largest tensor that they time, in MiB
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    #[arg(default_value_t = if IS_OPTIMISED { 64 } else { 8 })]
    mib: u16,

    /// How often each contender is timed
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    #[arg(default_value_t = if IS_OPTIMISED { 21 } else { 3 })]
    rounds: u16,
}

/// Why times on `device` say nothing of a GPU, if that is so.
fn caveat(device: &Device) -> Option<&'static str> {
    if !IS_OPTIMISED {
        return Some("these times are of an unoptimised build: use --release");
    }
    let is_software = device::describe(device).adapter.is_none_or(|it| it.is_software);
    is_software.then_some("these times are of a software adapter")
}

/// The seconds of each of `N` contenders in each round. They take turns, in an order that rotates, so
/// that a busy moment of the machine does not fall on one alone.
fn interleave<const N: usize>(
    rounds: u16,
    mut time: impl FnMut(usize) -> Result<f64>,
) -> Result<[Vec<f64>; N]> {
    let mut seconds = [const { Vec::new() }; N];
    for round in 0..usize::from(rounds) {
        for contender in (0..N).map(|turn| (round + turn) % N) {
            seconds[contender].push(time(contender)?);
        }
    }
    Ok(seconds)
}

/// Starts `work` on all ranks at once, and gives each the most seconds that any reports.
fn slowest(group: &ProcessGroup, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    group.barrier()?;
    Ok(group.all_reduce(vec![work()?], ReduceOp::Max)?[0])
}

/// What `work` returns, and the seconds until `device` has done all that it queued.
fn timed<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    device.sync()?;
    let start = Instant::now();
    let result = work()?;
    device.sync()?;
    Ok((result, start.elapsed().as_secs_f64()))
}

/// Our time over the peer's within each round, and whether the median of that is at most `target`.
fn compare(own: &[f64], peer: &[f64], target: Option<f64>) -> String {
    let ratios: Vec<_> = own.iter().zip(peer).map(|(own, peer)| own / peer).collect();
    let [low, ratio, high] = quartiles(&ratios);
    let verdict = target.map(|target| {
        format!(", target {target:.2}: {}", if ratio <= target { MET } else { MISSED })
    });
    format!("ratio {ratio:.3} (quartiles {low:.3} to {high:.3}){}", verdict.unwrap_or_default())
}

fn median(values: &[f64]) -> f64 {
    quartiles(values)[1]
}

fn quartiles(values: &[f64]) -> [f64; 3] {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_by_the_median_of_the_rounds_ratios() {
        let (own, peer) = ([1.04, 20.8, 9.0], [1.0, 20.0, 1.0]);
        let ratio = "ratio 1.040 (quartiles 1.040 to 9.000)";
        assert_eq!(compare(&own, &peer, Some(1.05)), format!("{ratio}, target 1.05: met"));
        assert_eq!(compare(&own, &peer, Some(1.0)), format!("{ratio}, target 1.00: MISSED"));
        assert_eq!(compare(&own, &peer, None), ratio);
    }

    #[test]
    fn each_contender_goes_first_in_turn() {
        let mut clock = 0.0;
        let turns = interleave(3, |_| {
            clock += 1.0;
            Ok(clock)
        });
        assert_eq!(turns.unwrap(), [[1.0, 4.0, 5.0], [2.0, 3.0, 6.0]]);
    }
}
