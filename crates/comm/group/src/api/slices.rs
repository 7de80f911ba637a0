//! Collectives on plain slices, for memory that the caller keeps. They copy no payload.
//!
//! After an error, what an output slice holds is unspecified.

use burn_std::Element;
use burnring_core::{CommResult, Rank, ReduceOp};

use crate::ProcessGroup;
use crate::call::{Counts, Operation, Reducer, Signature, even_shares, split, split_mut};
use crate::payload::{Layout, bytes_of, with_bytes_of};

impl ProcessGroup {
    /// [`all_reduce`](Self::all_reduce) in place. After an error, here and in every other call on
    /// slices, what the output holds is unspecified.
    #[track_caller]
    pub fn all_reduce_in_place<E: Element>(
        &self,
        values: &mut [E],
        op: ReduceOp,
    ) -> CommResult<()> {
        self.call_at_once("all_reduce", |operation| reduce(operation, values, op, None))
    }

    /// [`reduce`](Self::reduce) in place. The values of ranks other than `root` stay as they are.
    #[track_caller]
    pub fn reduce_in_place<E: Element>(
        &self,
        values: &mut [E],
        op: ReduceOp,
        root: Rank,
    ) -> CommResult<()> {
        self.call_at_once("reduce", |operation| {
            operation.require_root(root)?;
            reduce(operation, values, op, Some(root))
        })
    }

    /// [`broadcast`](Self::broadcast) in place.
    #[track_caller]
    pub fn broadcast_in_place<E: Element>(&self, values: &mut [E], root: Rank) -> CommResult<()> {
        self.call_at_once("broadcast_in_place", |operation| {
            operation.require_root(root)?;
            let len = [values.len()];
            operation
                .round(&Signature::of(Layout::of_slice::<E>(&len)).root(root), |backend, call| {
                    with_bytes_of(values, |bytes| backend.broadcast(call, bytes, root))
                })
        })
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into `output`, which has the length of this rank's
    /// share.
    #[track_caller]
    pub fn reduce_scatter_into<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        op: ReduceOp,
    ) -> CommResult<()> {
        self.call_at_once("reduce_scatter", |operation| {
            let reducer = operation.vet(Reducer::new(E::dtype(), op))?;
            let shares = even_shares(input.len(), operation.size());
            require_len(operation, "output", output.len(), shares.clone().nth(operation.rank()))?;
            let (len, inputs) = ([input.len()], split(bytes_of(input), byte_lens::<E>(shares)));
            operation.round(&Signature::of(Layout::of_slice::<E>(&len)).op(op), |backend, call| {
                with_bytes_of(output, |output| {
                    reducer.reduce_scatter(backend, call, &inputs, output)
                })
            })
        })
    }

    /// Lays every rank's `input` end to end in `output`. The inputs have one length.
    #[track_caller]
    pub fn all_gather_into<E: Element>(&self, input: &[E], output: &mut [E]) -> CommResult<()> {
        self.call_at_once("all_gather_into", |operation| {
            gather(operation, input, output, None, None)
        })
    }

    /// Like [`all_gather_into`](Self::all_gather_into), with `counts[r]` elements from rank `r`.
    #[track_caller]
    pub fn all_gather_uneven<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        counts: &[usize],
    ) -> CommResult<()> {
        self.call_at_once("all_gather_uneven", |operation| {
            gather(operation, input, output, Some(counts), None)
        })
    }

    /// Like [`all_gather_into`](Self::all_gather_into) on `root`. Other ranks' `output` is not used.
    #[track_caller]
    pub fn gather_into<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        root: Rank,
    ) -> CommResult<()> {
        self.call_at_once("gather_into", |operation| {
            gather(operation, input, output, None, Some(root))
        })
    }

    /// Like [`gather_into`](Self::gather_into), with `counts[r]` elements from rank `r`. All ranks
    /// pass the same counts.
    #[track_caller]
    pub fn gather_uneven<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        counts: &[usize],
        root: Rank,
    ) -> CommResult<()> {
        self.call_at_once("gather_uneven", |operation| {
            gather(operation, input, output, Some(counts), Some(root))
        })
    }

    /// Shares out the `input` of `root` in order of rank. The outputs have one length, and other
    /// ranks' `input` is not used.
    #[track_caller]
    pub fn scatter_into<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        root: Rank,
    ) -> CommResult<()> {
        self.call_at_once("scatter_into", |operation| scatter(operation, input, output, None, root))
    }

    /// Like [`scatter_into`](Self::scatter_into), with `counts[r]` elements for rank `r`. All ranks
    /// pass the same counts.
    #[track_caller]
    pub fn scatter_uneven<E: Element>(
        &self,
        input: &[E],
        output: &mut [E],
        counts: &[usize],
        root: Rank,
    ) -> CommResult<()> {
        self.call_at_once("scatter_uneven", |operation| {
            scatter(operation, input, output, Some(counts), root)
        })
    }

    /// Cuts `input` into one equal piece for each rank, and lays the pieces that come here end to end
    /// in `output`.
    #[track_caller]
    pub fn all_to_all_into<E: Element>(&self, input: &[E], output: &mut [E]) -> CommResult<()> {
        self.call_at_once("all_to_all_into", |operation| {
            let (len, size) = ([input.len()], operation.size());
            operation.require(input.len().is_multiple_of(size), || {
                format!(
                    "{} elements make no {size} equal pieces: use all_to_all_uneven",
                    input.len()
                )
            })?;
            require_len(operation, "output", output.len(), Some(input.len()))?;
            let counts = Counts::Equal { each: input.len() / size, ranks: size };
            exchange(
                operation,
                Signature::of(Layout::of_slice::<E>(&len)),
                (input, counts),
                (output, counts),
            )
        })
    }

    /// Like [`all_to_all_into`](Self::all_to_all_into), with `input_counts[r]` elements going to rank
    /// `r` and `output_counts[r]` coming from it.
    #[track_caller]
    pub fn all_to_all_uneven<E: Element>(
        &self,
        input: &[E],
        input_counts: &[usize],
        output: &mut [E],
        output_counts: &[usize],
    ) -> CommResult<()> {
        self.call_at_once("all_to_all_uneven", |operation| {
            require_counts(operation, "input", input.len(), input_counts)?;
            require_counts(operation, "output", output.len(), output_counts)?;
            let (len, ones) = ([input.len()], Counts::Equal { each: 1, ranks: operation.size() });
            let signature = || Signature::of(Layout::of_slice::<E>(&len)).any_rows();

            let sent: Vec<u64> = input_counts.iter().map(|count| *count as u64).collect();
            let mut coming = vec![0; sent.len()];
            exchange(operation, signature(), (&sent, ones), (&mut coming, ones))?;
            for (rank, (coming, expected)) in coming.iter().zip(output_counts).enumerate() {
                operation.require(*coming == *expected as u64, || {
                    format!(
                        "rank {rank} sends {coming} elements, but output_counts expects {expected}"
                    )
                })?;
            }
            exchange(
                operation,
                signature().detail("bytes".into()),
                (input, Counts::Listed(input_counts)),
                (output, Counts::Listed(output_counts)),
            )
        })
    }
}

#[inline(always)]
fn reduce<E: Element>(
    operation: &Operation,
    values: &mut [E],
    op: ReduceOp,
    root: Option<Rank>,
) -> CommResult<()> {
    let (len, reducer) = ([values.len()], operation.vet(Reducer::new(E::dtype(), op))?);
    operation
        .round(&Signature::of(Layout::of_slice::<E>(&len)).op(op).root(root), |backend, call| {
            with_bytes_of(values, |bytes| reducer.reduce(backend, call, bytes, root))
        })
}

#[inline(always)]
fn gather<E: Element>(
    operation: &Operation,
    input: &[E],
    output: &mut [E],
    counts: Option<&[usize]>,
    root: Option<Rank>,
) -> CommResult<()> {
    let len = [input.len()];
    let (signature, counts) =
        pieces::<E>(operation, ("input", &len), ("output", output.len()), counts, root)?;
    operation.round(&signature, |backend, call| {
        with_bytes_of(output, |output| {
            let mut blocks = split_mut(output, byte_lens::<E>(counts.iter()));
            match root {
                Some(root) => backend.gather(call, bytes_of(input), &mut blocks, root),
                None => backend.all_gather(call, bytes_of(input), &mut blocks),
            }
        })
    })
}

#[inline(always)]
fn scatter<E: Element>(
    operation: &Operation,
    input: &[E],
    output: &mut [E],
    counts: Option<&[usize]>,
    root: Rank,
) -> CommResult<()> {
    let len = [output.len()];
    let (signature, counts) =
        pieces::<E>(operation, ("output", &len), ("input", input.len()), counts, Some(root))?;
    let inputs = split(bytes_of(input), byte_lens::<E>(counts.iter()));
    operation.round(&signature, |backend, call| {
        with_bytes_of(output, |output| backend.scatter(call, &inputs, output, root))
    })
}

/// Checks this rank's piece, and the slice of all pieces where this rank uses it. Returns the
/// signature, and the counts to cut that slice by.
#[inline(always)]
fn pieces<'a, E: Element>(
    operation: &Operation,
    (piece, piece_len): (&str, &'a [usize; 1]),
    (whole, whole_len): (&str, usize),
    counts: Option<&'a [usize]>,
    root: Option<Rank>,
) -> CommResult<(Signature<'a>, Counts<'a>)> {
    root.map_or(Ok(()), |root| operation.require_root(root))?;
    let mut signature = Signature::of(Layout::of_slice::<E>(piece_len)).root(root);
    if let Some(counts) = counts {
        require_len(operation, "counts", counts.len(), Some(operation.size()))?;
        require_len(operation, piece, piece_len[0], Some(counts[operation.rank()]))?;
        signature = signature.any_rows().detail(format!("counts {counts:?}"));
    }
    if root.is_some_and(|root| root != operation.rank()) {
        return Ok((signature, Counts::Listed(&[])));
    }
    let equal = Counts::Equal { each: piece_len[0], ranks: operation.size() };
    let counts = counts.map_or(equal, Counts::Listed);
    require_len(operation, whole, whole_len, counts.total())?;
    Ok((signature, counts))
}

#[inline(always)]
fn exchange<E: Element>(
    operation: &Operation,
    signature: Signature,
    (input, input_counts): (&[E], Counts),
    (output, output_counts): (&mut [E], Counts),
) -> CommResult<()> {
    let inputs = split(bytes_of(input), byte_lens::<E>(input_counts.iter()));
    operation.round(&signature, |backend, call| {
        with_bytes_of(output, |output| {
            let mut outputs = split_mut(output, byte_lens::<E>(output_counts.iter()));
            backend.all_to_all(call, &inputs, &mut outputs)
        })
    })
}

fn byte_lens<E>(counts: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
    counts.into_iter().map(|count| count * size_of::<E>())
}

#[inline]
fn require_counts(
    operation: &Operation,
    name: &str,
    len: usize,
    counts: &[usize],
) -> CommResult<()> {
    require_len(operation, "the list of counts", counts.len(), Some(operation.size()))?;
    require_len(operation, name, len, Counts::Listed(counts).total())
}

#[inline]
fn require_len(
    operation: &Operation,
    name: &str,
    len: usize,
    needed: Option<usize>,
) -> CommResult<()> {
    operation.require(Some(len) == needed, || match needed {
        Some(needed) => format!("{name} has {len} elements, and needs {needed}"),
        None => format!("the counts for {name} add up to more than any slice holds"),
    })
}
