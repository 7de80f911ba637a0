//! One rank of burnring in `cargo xtask bench`. With the argument `shared`, it works in
//! `SharedBuffer`s.

mod harness;

use anyhow::Result;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::ProcessGroup;

use harness::{Collective, Harness};

fn main() -> Result<()> {
    let group = ProcessGroup::from_env()?;
    let mut shared = None;
    if std::env::args().nth(1).is_some_and(|argument| argument == "shared") {
        let len = std::env::var("BENCH_BUFFER_BYTES")?.parse::<usize>()? / size_of::<f32>();
        shared = Some((group.alloc::<f32>(len)?, group.alloc::<f32>(len)?));
    }

    let mut harness = Harness::join(concat!("burnring ", env!("CARGO_PKG_VERSION")))?;
    while let Some(case) = harness.next_case() {
        let own_buffers = shared.as_mut().map(|(input, output)| (&mut input[..], &mut output[..]));
        case.time(own_buffers, |collective, input, output| {
            call(&group, collective, input, output)
        })?;
    }
    Ok(())
}

fn call(
    group: &ProcessGroup,
    collective: Collective,
    input: &mut [f32],
    output: &mut [f32],
) -> CommResult<()> {
    match collective {
        Collective::AllReduce => group.all_reduce_in_place(input, ReduceOp::Sum),
        Collective::Broadcast => group.broadcast_in_place(input, 0),
        Collective::Reduce => group.reduce_in_place(input, ReduceOp::Sum, 0),
        Collective::AllGather => group.all_gather_into(input, output),
        Collective::ReduceScatter => group.reduce_scatter_into(input, output, ReduceOp::Sum),
        Collective::AllToAll => group.all_to_all_into(input, output),
        Collective::Gather => group.gather_into(input, output, 0),
        Collective::Scatter => group.scatter_into(input, output, 0),
        Collective::Barrier => group.barrier(),
    }
}
