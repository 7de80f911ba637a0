//! Times an all-reduce of wgpu's tensors by three routes, and counts the host's copies on each.
//!
//! A copy is as many bytes as the payload, in calls of 4 KiB or more, as `copies.rs` counts them on
//! Linux. A route's own copies are those beyond the last row's, which the collective needs anyway.
//! The check fails if the imported route makes one. On 2 ranks on lavapipe:
//!
//! | Route | Host copies | Of its own |
//! |---|---|---|
//! | Plain: `into_data`, `all_reduce`, `from_data` | 1.5 | 1 |
//! | Staged | 2.5 | 2 |
//! | Imported | 0.5 | 0 |
//! | A `SharedBuffer`, with no GPU | 0.5 | |

use anyhow::{Result, ensure};
use burn::prelude::*;
use burnring::extend::PIECE_LEN;
use burnring::{ProcessGroup, ReduceOp, SharedBuffer, device, pack, unpack};

use super::{Options, caveat, copies, interleave, median, slowest, timed};

const WARM_UP_ROUNDS: u16 = 3;

/// Copies of small things, such as headers, come to less than this share of the payload.
const NO_COPY: f64 = 0.05;

/// The last is the same collective on a `SharedBuffer`, whose copies every route needs.
const NAMES: [&str; 4] = ["plain", "staged", "imported", "no GPU"];
const IMPORTED: usize = 2;
const NO_GPU: usize = 3;

/// The two devices are one adapter, opened for each route.
pub(crate) fn check(
    group: &ProcessGroup,
    staging: &Device,
    importing: &Device,
    options: &Options,
) -> Result<()> {
    copies::leave_out_rings();
    let len = usize::from(options.mib) << 18;
    let values = |factor: usize| {
        TensorData::new((0..len).map(|index| (index % 1021 * factor) as f32).collect(), [len])
    };
    let sum = values((1..=group.world_size()).sum());
    let input = |device| Tensor::<1>::from_data(values(group.rank() + 1), device);
    let routes = [(plain as fn(&_, _) -> _, staging), (packed, staging), (packed, importing)];
    let routes = routes.map(|(all_reduce, device)| (all_reduce, input(device)));
    let mut shared = SharedBuffer::<f32>::new(len)?;

    let mut copied = [const { Vec::new() }; NAMES.len()];
    let mut time = |route: usize| {
        let Some((all_reduce, input)) = routes.get(route) else {
            let mut pieces = shared.chunks_mut(PIECE_LEN / size_of::<f32>());
            let reduce = |piece| group.all_reduce_in_place(piece, ReduceOp::Sum);
            let work = || Ok(pieces.try_for_each(reduce)?);
            return Ok(sample(group, staging, &mut copied[route], work)?.1);
        };
        // Like a gradient, the tensor is fresh from a kernel and held by nothing else.
        let (device, fresh) = (input.device(), input.clone().mul_scalar(1.0));
        let work = || all_reduce(group, fresh);
        let (result, seconds) = sample(group, &device, &mut copied[route], work)?;
        let is_right = result.try_into_data()?.as_bytes() == sum.as_bytes();
        ensure!(is_right, "the {} route gave a wrong sum", NAMES[route]);
        Ok(seconds)
    };
    interleave::<4>(WARM_UP_ROUNDS, &mut time)?;
    let millis = interleave::<4>(options.rounds, &mut time)?.map(|times| median(&times) * 1e3);

    let payloads = f64::from(options.rounds) * (len * size_of::<f32>()) as f64;
    let copies = copied.map(|bytes| bytes[WARM_UP_ROUNDS.into()..].iter().sum::<f64>() / payloads);
    let copies = group.all_reduce(copies.to_vec(), ReduceOp::Mean)?;
    let why_staged = group.all_gather_object(&device::describe(importing).why_staged)?;
    let why_staged = why_staged.into_iter().flatten().next();
    if group.rank() > 0 {
        return Ok(());
    }

    caveat(importing).inspect(|caveat| println!("{caveat}"));
    for (route, name) in NAMES.into_iter().enumerate() {
        if let Some(why) = why_staged.as_ref().filter(|_| route == IMPORTED) {
            println!("SKIPPED the imported route: {why}");
            continue;
        }
        let (all, own) = (copies[route], (copies[route] - copies[NO_GPU]).max(0.0));
        let counted = match copies::ARE_COUNTED {
            true => format!("{all:.2}, of its own {own:.2}"),
            false => "not counted".to_owned(),
        };
        let (mib, millis, speedup) = (options.mib, millis[route], millis[0] / millis[route]);
        println!(
            "{mib} MiB {name:8} {millis:7.1} ms, {speedup:.2} times plain's speed, host copies {counted}"
        );
        ensure!(route != IMPORTED || own < NO_COPY, "the imported route copies on the host");
    }
    Ok(())
}

fn plain(group: &ProcessGroup, tensor: Tensor<1>) -> Result<Tensor<1>> {
    let device = tensor.device();
    Ok(Tensor::from_data(group.all_reduce(tensor.into_data(), ReduceOp::Sum)?, &device))
}

fn packed(group: &ProcessGroup, tensor: Tensor<1>) -> Result<Tensor<1>> {
    Ok(unpack(group.all_reduce_packed(pack(vec![tensor])?, ReduceOp::Sum)?)?.remove(0))
}

/// What `work` returns and the slowest rank's seconds. The bytes that this rank copied go in `copied`.
fn sample<T>(
    group: &ProcessGroup,
    device: &Device,
    copied: &mut Vec<f64>,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, f64)> {
    device.sync()?;
    let mut result = None;
    let seconds = slowest(group, || {
        let before = copies::bytes_copied();
        let (value, seconds) = timed(device, work)?;
        copied.push((copies::bytes_copied() - before) as f64);
        result = Some(value);
        Ok(seconds)
    })?;
    Ok((result.expect("the work has run"), seconds))
}
