//! Times an all-reduce of GPU tensors by three routes, and counts the host's copies on each.

mod copies;
mod report;

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burnring::device::{self, Kind, Options, Route};
use burnring::extend::PIECE_LEN;
use burnring::{ProcessGroup, ReduceOp, SharedBuffer, pack, unpack};
use clap::{Parser, value_parser};

use report::{Report, Row, Sample};

const WARM_UP_ROUNDS: u32 = 3;

/// Times an all-reduce of GPU tensors by three routes, and counts the host's copies on each
#[derive(Parser)]
struct Flags {
    /// The adapter's place in the list, from 0. By default each rank takes its own
    #[arg(long)]
    adapter: Option<usize>,

    /// How many ranks to start, unless a launcher has set WORLD_SIZE
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=64))]
    ranks: u32,

    /// The size of the tensor in MiB
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    mib: u32,

    /// How often each route is timed
    #[arg(long, default_value_t = 21, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// One way to get a tensor's sum.
struct Contender {
    name: &'static str,
    all_reduce: fn(&ProcessGroup, Tensor<1>) -> Result<Tensor<1>>,
    input: Tensor<1>,
    samples: Vec<Sample>,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    if std::env::var_os("WORLD_SIZE").is_none() {
        return start_ranks(flags.ranks);
    }
    let group = ProcessGroup::from_env()?;
    copies::leave_out_rings();
    let report = measure(&group, &flags)?;
    match (group.rank(), flags.json) {
        (0, true) => println!("{}", serde_json::to_string(&report)?),
        (0, false) => println!("{report}"),
        _ => {}
    }
    Ok(())
}

fn measure(group: &ProcessGroup, flags: &Flags) -> Result<Report> {
    let open = |route| {
        let options = Options::new().kinds([Kind::Wgpu]).route(route);
        let Some(place) = flags.adapter else { return Ok(options.pick(group)?) };
        let adapters = device::adapters();
        let missing = || format!("there is no adapter {place} among {}", adapters.len());
        anyhow::Ok(options.open(adapters.get(place).with_context(missing)?)?)
    };
    let (staging, importing) = (open(Route::Staged)?, open(Route::Auto)?);
    let len = (flags.mib as usize) << 18;
    let values = |factor: usize| {
        TensorData::new((0..len).map(|index| (index % 1021 * factor) as f32).collect(), [len])
    };
    let sum = values((1..=group.world_size()).sum());
    let contender = |name, all_reduce, device: &Device| Contender {
        name,
        all_reduce,
        input: Tensor::from_data(values(group.rank() + 1), device),
        samples: Vec::new(),
    };
    let mut contenders = [
        contender("plain", plain as fn(&_, _) -> _, &staging),
        contender("staged", packed, &staging),
        contender("imported", packed, &importing),
    ];
    let mut shared = SharedBuffer::<f32>::new(len)?;
    let mut host_only = Vec::new();

    // The routes take turns, so that a busy moment of the machine does not fall on one alone.
    for round in 0..WARM_UP_ROUNDS + flags.rounds {
        for Contender { name, all_reduce, input, samples } in &mut contenders {
            // Like a gradient, the tensor is fresh from a kernel and held by nothing else.
            let (device, fresh) = (input.device(), input.clone().mul_scalar(1.0));
            device.sync()?;
            let (result, sample) = sample(group, || {
                let result = all_reduce(group, fresh)?;
                Ok(device.sync().map(|()| result)?)
            })?;
            samples.push(sample);
            if round == 0 || round + 1 == WARM_UP_ROUNDS + flags.rounds {
                let is_right = result.try_into_data()?.as_bytes() == sum.as_bytes();
                ensure!(is_right, "the {name} route gave a wrong sum");
            }
        }
        let mut pieces = shared.chunks_mut(PIECE_LEN / size_of::<f32>());
        let reduce = |piece| group.all_reduce_in_place(piece, ReduceOp::Sum);
        host_only.push(sample(group, || Ok(pieces.try_for_each(reduce)?))?.1);
    }

    let row =
        |name, samples: &[Sample]| Row::new(name, &samples[WARM_UP_ROUNDS as usize..], 4 * len);
    let description = device::describe(&importing);
    let why_not_imported = group.all_gather_object(&description.why_staged)?;
    let why_not_imported = why_not_imported.into_iter().flatten().next();
    let ran = contenders.iter().filter(|it| it.name != "imported" || why_not_imported.is_none());
    Ok(Report::new(
        description.adapter.context("the device is no GPU")?,
        (group.world_size(), flags.mib),
        ran.map(|contender| row(contender.name, &contender.samples)).collect(),
        row("host only", &host_only),
        why_not_imported,
    ))
}

fn plain(group: &ProcessGroup, tensor: Tensor<1>) -> Result<Tensor<1>> {
    let device = tensor.device();
    Ok(Tensor::from_data(group.all_reduce(tensor.into_data(), ReduceOp::Sum)?, &device))
}

fn packed(group: &ProcessGroup, tensor: Tensor<1>) -> Result<Tensor<1>> {
    Ok(unpack(group.all_reduce_packed(pack(vec![tensor])?, ReduceOp::Sum)?)?.remove(0))
}

/// Runs `work` on all ranks at once. The time is the slowest rank's, and the copies are their mean.
fn sample<T>(group: &ProcessGroup, work: impl FnOnce() -> Result<T>) -> Result<(T, Sample)> {
    group.barrier()?;
    let (start, before) = (Instant::now(), copies::bytes_copied());
    let result = work()?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), copies::bytes_copied());
    let copied = after.zip(before).map(|(after, before)| (after - before) as f64);
    let seconds = group.all_reduce(vec![seconds], ReduceOp::Max)?[0];
    let mean = group.all_reduce(vec![copied.unwrap_or(0.0)], ReduceOp::Mean)?[0];
    Ok((result, Sample { seconds, bytes_copied: copied.and(Some(mean)) }))
}

/// Runs this program once for each rank. When one fails, the others learn of it and end too.
fn start_ranks(count: u32) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let start = |rank: u32| {
        Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", count.to_string())])
            .envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port.to_string())])
            .spawn()
    };
    let ranks: Vec<_> = (0..count).map(start).collect::<Result<_, _>>()?;
    let ends: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait()).collect::<Result<_, _>>()?;
    ensure!(ends.iter().all(|end| end.success()), "a rank of the benchmark failed");
    Ok(())
}
