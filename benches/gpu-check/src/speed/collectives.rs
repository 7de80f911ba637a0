//! Times collectives on the GPU's tensors, beside the same in PyTorch.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::prelude::*;
use burnring::{BackendType, DistributedBackend, ProcessGroup, ReduceOp};

use super::{Options, caveat, compare, interleave, median, slowest, timed};
use crate::pytorch::{self, Peer};

const MIB: usize = 1 << 20;

/// Calls are timed in batches of about this long, since one call only queues its work.
const BATCH_SECONDS: f64 = 0.05;

#[derive(Clone, Copy)]
enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
}

use Collective::{AllGather, AllReduce, ReduceScatter};

pub(crate) fn check(
    group: &ProcessGroup,
    device: &Device,
    python: &Path,
    options: &Options,
) -> Result<()> {
    let (mut peer, why_no_targets) = start_peer(group, python)?;
    let why_no_targets = caveat(device).map(str::to_owned).or(why_no_targets);
    if let Some(why) = why_no_targets.as_ref().filter(|_| group.rank() == 0) {
        println!("no targets, since {why}");
    }
    let largest = usize::from(options.mib) * MIB;
    let sizes = [1 << 10, 64 << 10, MIB, 16 * MIB].into_iter().filter(|&bytes| bytes < largest);
    let sizes: Vec<_> = sizes.chain([largest]).collect();

    for collective in [AllReduce, AllGather, ReduceScatter] {
        for &bytes in &sizes {
            let share = (bytes / size_of::<f32>()).div_ceil(group.world_size());
            collective.verify(group, device, share)?;
            let [own, theirs] = collective.race(group, device, peer.as_mut(), share, options)?;

            let (name, kib, micros) = (collective.name(), bytes >> 10, median(&own) * 1e6);
            let mut line = format!("{name:14} {kib:7} KiB {micros:9.1} µs");
            if peer.is_some() {
                let target = if bytes >= MIB { 1.05 } else { 1.0 };
                let ratio = compare(&own, &theirs, why_no_targets.is_none().then_some(target));
                line += &format!(", PyTorch {:9.1} µs, {ratio}", median(&theirs) * 1e6);
            }
            if group.rank() == 0 {
                println!("{line}");
            }
        }
    }
    Ok(())
}

/// PyTorch, if it can run, and why it is no measure of the targets, if it is none.
fn start_peer(group: &ProcessGroup, python: &Path) -> Result<(Option<Peer>, Option<String>)> {
    let is_nccl = group.backend_type() == BackendType::Nccl;
    let found = pytorch::find(python).and_then(|found| {
        ensure!(!is_nccl || found.nccl_version.is_some(), "{} cannot use NCCL", found.version);
        Ok(found)
    });
    let found = group.all_gather_object(&found.map_err(|error| format!("{error:#}")))?.remove(0);
    let say = |line: String| (group.rank() == 0).then(|| println!("{line}"));
    let found = match found {
        Ok(found) => found,
        Err(why) => {
            say(format!("SKIPPED PyTorch: {why}"));
            return Ok((None, Some("there is nothing to compare with".to_owned())));
        }
    };
    let Some(theirs) = found.nccl_version.filter(|_| is_nccl) else {
        say(format!("PyTorch {} is on Gloo, with tensors on the CPU", found.version));
        return Ok((
            Some(Peer::start(group, python, "gloo")?),
            Some("this is not NCCL".to_owned()),
        ));
    };
    say(format!("PyTorch {} is on NCCL {theirs}", found.version));
    let own = DistributedBackend::NCCL.version()?;
    let difference = (own != theirs).then(|| format!("burnring is on NCCL {own}"));
    Ok((Some(Peer::start(group, python, "nccl")?), difference))
}

/// As in nccl-tests, a size is that of the larger tensor: one `share` of values for each rank.
impl Collective {
    fn name(self) -> &'static str {
        match self {
            AllReduce => "all_reduce",
            AllGather => "all_gather",
            ReduceScatter => "reduce_scatter",
        }
    }

    fn input_len(self, group: &ProcessGroup, share: usize) -> usize {
        if matches!(self, AllGather) { share } else { share * group.world_size() }
    }

    /// Makes `calls` calls, and returns the last one's result. As in PyTorch, an all-reduce replaces
    /// its input and the others keep theirs.
    fn repeat(
        self,
        group: &ProcessGroup,
        input: Tensor<1>,
        calls: usize,
    ) -> Result<Vec<Tensor<1>>> {
        let sum = ReduceOp::Sum;
        Ok(match self {
            AllReduce => vec![(0..calls).try_fold(input, |last, _| group.all_reduce(last, sum))?],
            AllGather => (0..calls).try_fold(Vec::new(), |_, _| group.all_gather(input.clone()))?,
            ReduceScatter => (0..calls).try_fold(Vec::new(), |_, _| {
                group.reduce_scatter(input.clone(), sum).map(|own| vec![own])
            })?,
        })
    }

    fn verify(self, group: &ProcessGroup, device: &Device, share: usize) -> Result<()> {
        let (rank, ranks, len) = (group.rank(), group.world_size(), self.input_len(group, share));
        let value = |at: usize, factor: usize| (at % 1021 * factor) as f32;
        let input = TensorData::new((0..len).map(|at| value(at, rank + 1)).collect(), [len]);
        let sum = |at| value(at, ranks * (ranks + 1) / 2);
        let expected: Vec<_> = match self {
            AllReduce => (0..len).map(sum).collect(),
            AllGather => (0..len * ranks).map(|at| value(at % len, at / len + 1)).collect(),
            ReduceScatter => (rank * share..(rank + 1) * share).map(sum).collect(),
        };
        let result = self.repeat(group, Tensor::from_data(input, device), 1)?;
        let result = Tensor::cat(result, 0).try_into_data()?;
        ensure!(result.iter::<f32>().eq(expected), "{} of {len} values is wrong", self.name());
        Ok(())
    }

    /// The seconds of one call in each round: ours, and the peer's or zero.
    fn race(
        self,
        group: &ProcessGroup,
        device: &Device,
        mut peer: Option<&mut Peer>,
        share: usize,
        options: &Options,
    ) -> Result<[Vec<f64>; 2]> {
        let mut time = |contender, calls: usize| {
            // Zeros stay finite however often they are summed. The sync makes them before the clock starts.
            let input = Tensor::zeros([self.input_len(group, share)], device);
            device.sync()?;
            let seconds = slowest(group, || match (contender, &mut peer) {
                (0, _) => Ok(timed(device, || self.repeat(group, input, calls))?.1),
                (_, Some(peer)) => peer.time(self.name(), share * group.world_size(), calls),
                (_, None) => Ok(0.0),
            })?;
            Ok(seconds / calls as f64)
        };
        let [own, theirs] = interleave(2, |contender| time(contender, 4))?;
        let calls = ((BATCH_SECONDS / own[1].max(theirs[1])) as usize).clamp(4, 2000);
        interleave(options.rounds, |contender| time(contender, calls))
    }
}
