//! One rank of `cargo xtask bench-libraries`. Its arguments are the number of samples, and sizes in bytes.
//!
//! burnring and each of the library's own calls take turns on one buffer, in one process. A sample
//! counts for as long as its slowest rank took, and the median is reported.

mod direct;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;

use direct::Direct;

/// A sample makes calls until about this much is reduced, or this many are made.
const SAMPLE_BYTES: usize = 16 << 20;
const SAMPLE_CALLS: usize = 50;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let samples: usize = arguments.next().context("no number of samples was given")?.parse()?;
    let group = ProcessGroup::from_env()?;
    let mut direct = Direct::beside(&group)?;
    let show = |line: String| (group.rank() == 0).then(|| println!("{line}"));
    show("| Size | burnring, µs | Direct, µs | More, µs | More | The best direct call |".into());
    show("|---|--:|--:|--:|--:|---|".into());
    for size in arguments {
        let bytes = parse_size::Config::new().with_binary().parse_size(&size)? as usize;
        ensure!((4..=1 << 32).contains(&bytes), "{size} is not from 4 B to 4 GiB");
        direct.resize(bytes / 4);
        let mut times = race(&group, &mut direct, samples.max(1))?;
        let ours = times.pop().expect("burnring takes the last turn");
        let ways = times.into_iter().zip(direct.ways);
        let (best, way) = ways.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a direct call");
        let (more, share) = (ours - best, (ours / best - 1.0) * 100.0);
        show(format!("| {size} | {ours:.1} | {best:.1} | {more:+.1} | {share:+.0}% | {way} |"));
    }
    Ok(group.barrier()?)
}

/// The microseconds of a call in each direct way, and last through burnring.
fn race(group: &ProcessGroup, direct: &mut Direct, samples: usize) -> Result<Vec<f64>> {
    let (turns, size) = (direct.ways.len() + 1, group.world_size());
    for turn in 0..turns {
        let own = (0..).map(|index| (index % 251 + group.rank()) as f32);
        direct.values().iter_mut().zip(own).for_each(|(value, own)| *value = own);
        let sums = (0..).map(|index| (index % 251 * size + size * (size - 1) / 2) as f32);
        let is_right = sum(group, direct, turn)?.iter().zip(sums).all(|(got, sum)| *got == sum);
        ensure!(is_right, "{} gave a wrong sum", direct.ways.get(turn).unwrap_or(&"burnring"));
        group.barrier()?;
    }
    direct.values().fill(0.0);

    let calls = (SAMPLE_BYTES / size_of_val(direct.values())).clamp(1, SAMPLE_CALLS);
    let mut times = vec![vec![0.0; samples]; turns];
    for (sample, place) in (0..samples).flat_map(|it| (0..turns).map(move |place| (it, place))) {
        let turn = (sample + place) % turns;
        group.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| sum(group, direct, turn).map(drop))?;
        times[turn][sample] = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    let median = |times: Vec<f64>| {
        let mut slowest = group.all_reduce(times, ReduceOp::Max)?;
        slowest.sort_by(f64::total_cmp);
        Ok(slowest[samples / 2])
    };
    times.into_iter().map(median).collect()
}

fn sum<'a>(group: &ProcessGroup, direct: &'a mut Direct, turn: usize) -> Result<&'a [f32]> {
    if turn < direct.ways.len() {
        return Ok(direct.run(turn));
    }
    group.all_reduce_in_place(direct.values(), ReduceOp::Sum)?;
    Ok(direct.values())
}
