//! One rank of `cargo xtask bench-links`. Its arguments are a number of rounds, and sizes in bytes.
//!
//! The ranks form two jobs, which take turns. For each size it prints the median seconds of an
//! all-reduce in the clear and of an encrypted one.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burnring_core::ReduceOp;
use burnring_group::{ProcessGroup, Settings};

fn main() -> Result<()> {
    let numbers: Vec<usize> =
        std::env::args().skip(1).map(|it| it.parse()).collect::<Result<_, _>>()?;
    let (&rounds, sizes) = numbers.split_first().context("the number of rounds is missing")?;
    let join = |encryption| ProcessGroup::with_settings(&Settings::new().encryption(encryption));
    let groups = [join("off")?, join("always")?];
    for &bytes in sizes {
        let mut values = vec![0; bytes / size_of::<u32>()];
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..=rounds {
            for (group, times) in groups.iter().zip(&mut times) {
                times.push(time(group, &mut values)?);
            }
        }
        for mut times in times {
            // In the first round TCP finds the path's rate.
            let timed = &mut times[1..];
            timed.sort_by(f64::total_cmp);
            println!("{}", timed[rounds / 2]);
        }
    }
    Ok(())
}

/// The seconds of one call, on the slowest rank.
fn time(group: &ProcessGroup, values: &mut [u32]) -> Result<f64> {
    let calls = ((64 << 20) / size_of_val(values)).clamp(1, 2000);
    let own = |at: usize, rank: usize| (at as u32).rotate_left(rank as u32);
    values.iter_mut().enumerate().for_each(|(at, value)| *value = own(at, group.rank()));
    group.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        group.all_reduce_in_place(values, ReduceOp::Max)?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
    group.all_reduce_in_place(&mut seconds, ReduceOp::Max)?;
    let greatest = |at| (0..group.world_size()).map(|rank| own(at, rank)).max();
    ensure!(values.iter().enumerate().all(|(at, it)| Some(*it) == greatest(at)), "a wrong result");
    Ok(seconds[0])
}
