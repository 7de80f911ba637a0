//! Cutting buffers into one block for each rank.

use burnring_core::{Backend, Call, CommError, CommResult, ErrorKind, WorldSize};
use smallvec::SmallVec;

/// One item for each rank, which in a small group needs no allocation.
pub(crate) type PerRank<T> = SmallVec<[T; 8]>;

/// The longest description of a call.
const MAX_REPORT_LEN: u64 = 1 << 20;

/// Shares out `total`, with one more for each of the first `total % size` ranks.
pub(crate) fn even_shares(total: usize, size: WorldSize) -> impl Iterator<Item = usize> + Clone {
    (0..size).map(move |rank| total / size + usize::from(rank < total % size))
}

/// `lens` add up to no more than `bytes` has.
pub(crate) fn split(mut bytes: &[u8], lens: impl IntoIterator<Item = usize>) -> PerRank<&[u8]> {
    lens.into_iter().map(|len| bytes.split_off(..len).unwrap_or_default()).collect()
}

/// `lens` add up to no more than `bytes` has.
pub(crate) fn split_mut(
    mut bytes: &mut [u8],
    lens: impl IntoIterator<Item = usize>,
) -> PerRank<&mut [u8]> {
    lens.into_iter().map(|len| bytes.split_off_mut(..len).unwrap_or_default()).collect()
}

/// Gathers a short description from each rank, of a length that only it knows.
pub(crate) fn all_gather_bytes(
    backend: &dyn Backend,
    call: &Call,
    own: &[u8],
) -> CommResult<Vec<Vec<u8>>> {
    let mut lens = vec![[0; 8]; backend.world_size()];
    let mut blocks: Vec<_> = lens.iter_mut().map(|len| &mut len[..]).collect();
    backend.all_gather(call, &(own.len() as u64).to_le_bytes(), &mut blocks)?;

    let room = |(rank, len): (usize, [u8; 8])| match u64::from_le_bytes(len) {
        len @ ..=MAX_REPORT_LEN => Ok(vec![0; len as usize]),
        len => {
            let message = format!("rank {rank} needs {len} bytes to describe its call");
            Err(CommError::new(ErrorKind::Limit, message).about([rank]))
        }
    };
    let mut all = lens.into_iter().enumerate().map(room).collect::<CommResult<Vec<_>>>()?;
    backend.all_gather(
        call,
        own,
        &mut all.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
    )?;
    Ok(all)
}
