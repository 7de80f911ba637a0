//! NCCL's calls that move data.

use std::cell::RefCell;
use std::ffi::c_int;

use crate::arithmetic::{reduce, width};
use crate::communicator::Communicator;
use crate::driver::{Stream, with_memory};
use crate::{broken, note, rule, setting};

type Comm = &'static Communicator;

/// An address on a card, and a length in bytes.
type Region = (u64, usize);

fn read(comm: Comm, (address, len): Region) -> Vec<u8> {
    with_memory(comm.card, address, len, |bytes| bytes.to_vec())
}

fn write(comm: Comm, (address, len): Region, from: &[u8]) {
    with_memory(comm.card, address, len, |bytes| bytes.copy_from_slice(from));
}

/// Gives each rank's `input` to `result`, which says what goes to this rank's `output`.
fn collective(
    (call, terms): (String, String),
    (comm, stream): (Comm, &'static Stream),
    [input, output]: [Region; 2],
    result: impl FnOnce(Vec<Vec<u8>>) -> Option<Vec<u8>> + Send + 'static,
) -> c_int {
    let ((short, short_len), (long, long_len)) =
        if input.1 < output.1 { (input, output) } else { (output, input) };
    let in_place = long + if short_len < long_len { (comm.rank * short_len) as u64 } else { 0 };
    let is_apart = short + short_len as u64 <= long || long + long_len as u64 <= short;
    rule!(is_apart || short == in_place, "the buffers of {call} overlap, but are not in place");
    if let Err(code) = comm.admit(&call, stream) {
        return code;
    }
    comm.launch(stream, move |mesh| {
        let inputs = mesh.gather(&format!("{call} {terms}"), &read(comm, input))?;
        result(inputs).map(|bytes| write(comm, output, &bytes))
    })
}

fn region(address: u64, count: usize, dtype: c_int) -> Region {
    rule!(address.is_multiple_of(width(dtype) as u64), "{address:#x} is not aligned");
    (address, count * width(dtype))
}

fn rank_of(comm: Comm, rank: c_int) -> usize {
    rule!((0..comm.size).contains(&(rank as usize)), "there is no rank {rank}");
    rank as usize
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    dtype: c_int,
    op: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let call = (format!("ncclAllReduce {count}"), format!("{dtype} {op}"));
    let regions = [from, to].map(|address| region(address, count, dtype));
    collective(call, (comm, stream), regions, move |mut inputs| {
        inputs.truncate(if setting("fault").as_deref() == Some("drop a rank") {
            1
        } else {
            usize::MAX
        });
        Some(reduce(dtype, op, inputs))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduce(
    from: u64,
    to: u64,
    count: usize,
    dtype: c_int,
    op: c_int,
    root: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let call = (format!("ncclReduce {count}"), format!("{dtype} {op} {root}"));
    let is_root = rank_of(comm, root) == comm.rank;
    let regions =
        [from, if is_root { to } else { from }].map(|address| region(address, count, dtype));
    collective(call, (comm, stream), regions, move |all| is_root.then(|| reduce(dtype, op, all)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    dtype: c_int,
    op: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let call = (format!("ncclReduceScatter {count}"), format!("{dtype} {op}"));
    let regions @ [_, (_, len)] =
        [region(from, count * comm.size, dtype), region(to, count, dtype)];
    let own = move |input: Vec<u8>| input[comm.rank * len..][..len].to_vec();
    collective(call, (comm, stream), regions, move |inputs| {
        Some(reduce(dtype, op, inputs.into_iter().map(own).collect()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    dtype: c_int,
    root: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let call = (format!("ncclBroadcast {count}"), format!("{dtype} {root}"));
    let (regions, root) = ([from, to].map(|at| region(at, count, dtype)), rank_of(comm, root));
    collective(call, (comm, stream), regions, move |inputs| inputs.into_iter().nth(root))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    dtype: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let call = (format!("ncclAllGather {count}"), dtype.to_string());
    let regions = [region(from, count, dtype), region(to, count * comm.size, dtype)];
    collective(call, (comm, stream), regions, |inputs| Some(inputs.concat()))
}

struct Message {
    call: &'static str,
    region: Region,
    peer: usize,
    comm: Comm,
    stream: &'static Stream,
}

/// The messages so far, or the error of one of them.
type Group = Result<Vec<Message>, c_int>;

thread_local!(static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) });

fn queue(message: Message) -> c_int {
    let admitted = message.comm.admit(message.call, message.stream);
    GROUP.with_borrow_mut(|group| match (group, admitted) {
        (None, _) => broken("a send or a receive outside a group can deadlock"),
        (Some(Ok(messages)), Ok(())) => messages.push(message),
        (Some(group), refusal) => *group = Err(refusal.err().unwrap_or(5)),
    });
    admitted.err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    from: u64,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let (region, peer) = (region(from, count, dtype), rank_of(comm, peer));
    queue(Message { call: "ncclSend", region, peer, comm, stream })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Comm,
    stream: &'static Stream,
) -> c_int {
    let (region, peer) = (region(to, count, dtype), rank_of(comm, peer));
    queue(Message { call: "ncclRecv", region, peer, comm, stream })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> c_int {
    note("ncclGroupStart");
    rule!(GROUP.replace(Some(Ok(Vec::new()))).is_none(), "a group was left open");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> c_int {
    note("ncclGroupEnd");
    let mut messages = match GROUP.take().unwrap_or_else(|| broken("no group is open")) {
        Ok(messages) => messages,
        Err(code) => return code,
    };
    let Some(&Message { comm, stream, .. }) = messages.first() else { return 0 };
    messages.sort_by_key(|message| message.call == "ncclRecv");
    comm.launch(stream, move |mesh| {
        for Message { call, region, peer, .. } in messages {
            let label = format!("a message of {} bytes", region.1);
            match call {
                "ncclSend" => mesh.send(peer, &label, &read(comm, region)),
                _ => write(comm, region, &mesh.receive(peer, &label)?),
            }
        }
        Some(())
    })
}
