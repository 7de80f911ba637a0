//! Collectives that move payloads unchanged.
//!
//! On the host, where lengths may differ, a first round tells them and a second moves the bytes. An errored input
//! spoils only the outputs that are copies of it.

use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_ir::TensorError;

use crate::call::{Faults, Offer, Operation, Signature};
use crate::on_card::{Collective, Destination, Operand};
use crate::payload::{HostTensor, Input, Layout, own_placement, zeroed};
use crate::pending::Output;
use crate::site::Site;
use crate::{Payload, Pending, ProcessGroup};

impl ProcessGroup {
    /// Returns once every rank has called it, and has [synchronized](Self::synchronize) its card.
    #[track_caller]
    pub fn barrier(&self) -> CommResult<()> {
        self.call_recorded(Site::here("barrier"), self.member.card_path.is_none(), barrier)
    }

    /// [`barrier`](Self::barrier) without blocking.
    #[track_caller]
    pub fn barrier_async(&self) -> Pending<()> {
        self.call_async("barrier", barrier)
    }

    /// Gives every rank the `value` of `root`. All pass the same dtype and shape.
    #[track_caller]
    pub fn broadcast<T: Payload>(&self, value: T, root: Rank) -> CommResult<T> {
        let value = Operand::new(value, &self.member);
        self.call("broadcast", |operation| broadcast(operation, value, root)?.finish())
    }

    /// [`broadcast`](Self::broadcast) without blocking.
    #[track_caller]
    pub fn broadcast_async<T: Payload>(&self, value: T, root: Rank) -> Pending<T> {
        let value = Operand::new(value, &self.member);
        self.queue_async("broadcast", move |operation| broadcast(operation, value, root))
    }

    /// Gives every rank the `value` of each, in order of rank. Dimension 0 may differ by rank.
    #[track_caller]
    pub fn all_gather<T: Payload>(&self, value: T) -> CommResult<Vec<T>> {
        let value = Operand::new(value, &self.member);
        self.call("all_gather", |operation| gather(operation, value, None)?.finish())
    }

    /// [`all_gather`](Self::all_gather) without blocking.
    #[track_caller]
    pub fn all_gather_async<T: Payload>(&self, value: T) -> Pending<Vec<T>> {
        let value = Operand::new(value, &self.member);
        self.queue_async("all_gather", |operation| gather(operation, value, None))
    }

    /// Gives `root` the `value` of each rank, in order of rank. Dimension 0 may differ by rank.
    #[track_caller]
    pub fn gather<T: Payload>(&self, value: T, root: Rank) -> CommResult<Option<Vec<T>>> {
        let value = Operand::new(value, &self.member);
        self.call("gather", |operation| gather_on(operation, value, root)?.finish())
    }

    /// [`gather`](Self::gather) without blocking.
    #[track_caller]
    pub fn gather_async<T: Payload>(&self, value: T, root: Rank) -> Pending<Option<Vec<T>>> {
        let value = Operand::new(value, &self.member);
        self.queue_async("gather", move |operation| gather_on(operation, value, root))
    }

    /// Gives rank `r` the value `values[r]` of `root`, of whatever dtype and shape. The other ranks
    /// pass `None`, and get a `burn::Tensor` on their [own device](Self::set_device).
    #[track_caller]
    pub fn scatter<T: Payload>(&self, values: Option<Vec<T>>, root: Rank) -> CommResult<T> {
        let values = self.scattered(values, root);
        self.call("scatter", |operation| scatter(operation, values, root)?.finish())
    }

    /// [`scatter`](Self::scatter) without blocking.
    #[track_caller]
    pub fn scatter_async<T: Payload>(&self, values: Option<Vec<T>>, root: Rank) -> Pending<T> {
        let values = self.scattered(values, root);
        self.queue_async("scatter", move |operation| scatter(operation, values, root))
    }

    /// Sends `values[r]` to rank `r`, and returns what each rank sent here. Dimension 0 may differ
    /// between all of them, and may be 0.
    #[track_caller]
    pub fn all_to_all<T: Payload>(&self, values: Vec<T>) -> CommResult<Vec<T>> {
        let values = self.operands(values);
        self.call("all_to_all", |operation| all_to_all(operation, values)?.finish())
    }

    /// [`all_to_all`](Self::all_to_all) without blocking.
    #[track_caller]
    pub fn all_to_all_async<T: Payload>(&self, values: Vec<T>) -> Pending<Vec<T>> {
        let values = self.operands(values);
        self.queue_async("all_to_all", |operation| all_to_all(operation, values))
    }

    fn operands<T: Payload>(&self, values: Vec<T>) -> Vec<Operand<T>> {
        values.into_iter().map(|value| Operand::new(value, &self.member)).collect()
    }

    fn scattered<T: Payload>(&self, values: Option<Vec<T>>, root: Rank) -> Scattered<T> {
        match self.rank() == root {
            true => Scattered::Values(self.operands(values.unwrap_or_default())),
            false => Scattered::To(Destination::new(own_placement::<T>(self.node()), &self.member)),
        }
    }
}

/// What the root brings to a scatter, and what the others do.
pub(super) enum Scattered<T: Payload> {
    Values(Vec<Operand<T>>),
    To(Option<Destination<T>>),
}

/// A piece as its receiver is told of it.
type Announced = Result<Layout<'static>, TensorError>;

#[inline(always)]
pub(super) fn barrier(operation: &mut Operation) -> CommResult<()> {
    operation.member().synchronize()?;
    operation.round(&Signature::default(), |backend, call| backend.barrier(call))
}

pub(super) fn broadcast<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    root: Rank,
) -> CommResult<Output<T>> {
    operation.require_root(root)?;
    if let Some(queued) = value.queue(operation, Collective::Broadcast(root))? {
        return Ok(queued.only());
    }
    let (input, placement) = value.take(operation.scope());
    operation.give(broadcast_on_host(operation, input, root)?, &placement).map(Output::Ready)
}

pub(super) fn broadcast_on_host(
    operation: &Operation,
    input: Input,
    root: Rank,
) -> CommResult<Input> {
    let mut input = input.and_then(HostTensor::made_writable);
    let attempt = |input: &mut Input| {
        let signature = Signature::new(Offer::of(input)).root(root);
        operation
            .attempt(&signature, |backend, call| backend.broadcast(call, bytes_mut(input), root))
    };
    if let Some(Faults { mut inputs, .. }) = attempt(&mut input)? {
        // Only the root's value is read, so the others' errors are simply overwritten.
        input = match (inputs.swap_remove(root), input) {
            (Ok(layout), Err(_)) => Ok(operation.vet(HostTensor::zeroed(layout))?),
            (announced, own) => announced.and(own),
        };
        if input.is_ok()
            && let Some(faults) = attempt(&mut input)?
        {
            input = Err(faults.first);
        }
    }
    Ok(input)
}

fn gather_on<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    root: Rank,
) -> CommResult<Output<Option<Vec<T>>>> {
    operation.require_root(root)?;
    let is_root = operation.rank() == root;
    Ok(gather(operation, value, Some(root))?.map(move |all| is_root.then_some(all)))
}

fn gather<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    root: Option<Rank>,
) -> CommResult<Output<Vec<T>>> {
    if let Some(queued) = value.queue(operation, Collective::Gather(root))? {
        return Ok(queued);
    }
    let (input, placement) = value.take(operation.scope());
    let mut sizes = vec![Size::default(); operation.size()];
    let faults = operation.attempt(
        &Signature::new(Offer::of(&input)).root(root).any_rows(),
        |backend, call| {
            backend.all_gather(call, &size_of_piece(&input), &mut blocks_mut(&mut sizes))
        },
    )?;
    let announced: Vec<Announced> = match (faults, &input) {
        (Some(faults), _) => faults.inputs,
        (None, own) => sizes.iter().map(|size| sized_like(own, size)).collect(),
    };

    let receives = root.is_none_or(|root| root == operation.rank());
    let first_error = announced.iter().find_map(|piece| piece.as_ref().err().cloned());
    let mut outputs = if receives { make_room(operation, announced)? } else { Vec::new() };
    operation.round(&Signature::default().root(root).detail("bytes".into()), |backend, call| {
        let mut blocks: Vec<_> = outputs.iter_mut().map(bytes_mut).collect();
        match root {
            Some(root) => backend.gather(call, bytes(&input), &mut blocks, root),
            None => backend.all_gather(call, bytes(&input), &mut blocks),
        }
    })?;
    if let Some(error) = first_error.filter(|_| !receives) {
        operation.give::<T>(Err(error), &placement)?;
    }
    give_all(operation, outputs, &placement)
}

pub(super) fn scatter<T: Payload>(
    operation: &Operation,
    values: Scattered<T>,
    root: Rank,
) -> CommResult<Output<T>> {
    operation.require_root(root)?;
    let queued = match &values {
        Scattered::Values(values) => {
            Operand::queue_all(values, operation, Collective::Scatter(root))?
        }
        Scattered::To(Some(card)) => card.queue(operation, Collective::Scatter(root), &[])?,
        Scattered::To(None) => None,
    };
    if let Some(queued) = queued {
        return Ok(queued.only());
    }
    let (inputs, placement) = match values {
        Scattered::Values(values) => take_one_for_each(operation, values)?,
        Scattered::To(_) => (Vec::new(), None),
    };
    let layouts: Vec<_> =
        inputs.iter().map(|input| input.as_ref().map(|tensor| &tensor.layout)).collect();
    let described =
        broadcast_bytes(operation, postcard::to_stdvec(&layouts).unwrap_or_default(), root)?;
    let own = announced_to(operation.rank(), &described, root);
    let mut output = make_room(operation, vec![operation.vet(own)?])?.swap_remove(0);
    operation.round(
        &Signature::default().root(root).detail("pieces".into()),
        |backend, call| {
            backend.scatter(
                call,
                &inputs.iter().map(bytes).collect::<Vec<_>>(),
                bytes_mut(&mut output),
                root,
            )
        },
    )?;
    operation.give(output, &placement).map(Output::Ready)
}

fn announced_to(rank: Rank, described: &[u8], root: Rank) -> CommResult<Announced> {
    let all = postcard::from_bytes::<Vec<Announced>>(described).ok();
    all.and_then(|all| all.into_iter().nth(rank)).ok_or_else(|| {
        CommError::new(ErrorKind::Protocol, format!("rank {root} described its values unreadably"))
    })
}

fn all_to_all<T: Payload>(
    operation: &Operation,
    values: Vec<Operand<T>>,
) -> CommResult<Output<Vec<T>>> {
    if let Some(queued) = Operand::queue_all(&values, operation, Collective::AllToAll)? {
        return Ok(queued);
    }
    let (mut inputs, placement) = take_one_for_each(operation, values)?;
    // A rank's values are one input: if any is errored, all are.
    if let Some(error) = inputs.iter().find_map(|input| input.as_ref().err().cloned()) {
        inputs.fill_with(|| Err(error.clone()));
    }
    let layouts = || inputs.iter().flatten().map(|tensor| &tensor.layout);
    if let Some(first) = layouts().next() {
        for other in layouts() {
            operation.require(other.with_rows(0, 0) == first.with_rows(0, 0), || {
                format!("only dimension 0 may differ between the values, but they have {first} and {other}")
            })?;
        }
    }

    let sent: Vec<Size> = inputs.iter().map(size_of_piece).collect();
    let mut sizes = vec![Size::default(); operation.size()];
    let mut exchange_sizes = |signature: Signature| {
        let sent: Vec<_> = sent.iter().map(|size| &size[..]).collect();
        operation.attempt(&signature, |backend, call| {
            backend.all_to_all(call, &sent, &mut blocks_mut(&mut sizes))
        })
    };
    let announced: Vec<Announced> =
        match exchange_sizes(Signature::new(Offer::of(&inputs[0])).any_rows())? {
            None => sizes.iter().map(|size| sized_like(&inputs[0], size)).collect(),
            Some(faults) => {
                exchange_sizes(Signature::default().detail("sizes".into()))?;
                let resize =
                    |(model, size): (Announced, &Size)| model.map(|layout| resized(&layout, size));
                faults.inputs.into_iter().zip(&sizes).map(resize).collect()
            }
        };
    let mut outputs = make_room(operation, announced)?;
    operation.round(&Signature::default().detail("bytes".into()), |backend, call| {
        let inputs: Vec<_> = inputs.iter().map(bytes).collect();
        backend.all_to_all(
            call,
            &inputs,
            &mut outputs.iter_mut().map(bytes_mut).collect::<Vec<_>>(),
        )
    })?;
    give_all(operation, outputs, &placement)
}

/// Also returns the placement of the value that this rank keeps, or else of any.
fn take_one_for_each<T: Payload>(
    operation: &Operation,
    values: Vec<Operand<T>>,
) -> CommResult<(Vec<Input>, Option<T::Placement>)> {
    let (count, size) = (values.len(), operation.size());
    operation.require(count == size, || format!("got {count} values for a group of {size}"))?;
    let (inputs, mut placements): (Vec<_>, Vec<_>) =
        values.into_iter().map(|value| value.take(operation.scope())).unzip();
    placements.swap(0, operation.rank());
    Ok((inputs, placements.into_iter().flatten().next()))
}

fn give_all<T: Payload>(
    operation: &Operation,
    outputs: Vec<Input>,
    placement: &Option<T::Placement>,
) -> CommResult<Output<Vec<T>>> {
    let values = outputs.into_iter().map(|output| operation.give(output, placement));
    values.collect::<CommResult<_>>().map(Output::Ready)
}

fn make_room(operation: &Operation, announced: Vec<Announced>) -> CommResult<Vec<Input>> {
    let room = |piece: Announced| match piece {
        Ok(layout) => operation.vet(HostTensor::zeroed(layout)).map(Ok),
        Err(error) => Ok(Err(error)),
    };
    announced.into_iter().map(room).collect()
}

/// A piece's rows and bytes.
type Size = [u8; 16];

fn size_of_piece(input: &Input) -> Size {
    let (rows, len) =
        input.as_ref().map_or((0, 0), |tensor| (tensor.layout.rows(), tensor.layout.byte_len));
    bytemuck::cast([(rows as u64).to_le_bytes(), (len as u64).to_le_bytes()])
}

fn resized(layout: &Layout, size: &Size) -> Layout<'static> {
    let halves: [[u8; 8]; 2] = bytemuck::cast(*size);
    let [rows, len] = halves.map(|half| u64::from_le_bytes(half).try_into().unwrap_or(usize::MAX));
    layout.with_rows(rows, len)
}

fn sized_like(model: &Input, size: &Size) -> Announced {
    model.as_ref().map(|tensor| resized(&tensor.layout, size)).map_err(Clone::clone)
}

fn blocks_mut(sizes: &mut [Size]) -> Vec<&mut [u8]> {
    sizes.iter_mut().map(|size| &mut size[..]).collect()
}

fn bytes(input: &Input) -> &[u8] {
    input.as_ref().map_or(&[], |tensor| &tensor.bytes)
}

fn bytes_mut(input: &mut Input) -> &mut [u8] {
    input.as_mut().map_or(&mut [], |tensor| &mut tensor.bytes)
}

/// Gives every rank the `bytes` of `root`, whose length only it knows.
pub(super) fn broadcast_bytes(
    operation: &Operation,
    mut bytes: Vec<u8>,
    root: Rank,
) -> CommResult<Vec<u8>> {
    let mut len = (bytes.len() as u64).to_le_bytes();
    operation.round(&Signature::default().root(root), |backend, call| {
        backend.broadcast(call, &mut len, root)
    })?;
    if operation.rank() != root {
        bytes = room_for_bytes(operation, len)?;
    }
    let signature = Signature::default().root(root).detail("bytes".into());
    operation.round(&signature, |backend, call| backend.broadcast(call, &mut bytes, root))?;
    Ok(bytes)
}

pub(super) fn room_for_bytes(operation: &Operation, len: [u8; 8]) -> CommResult<Vec<u8>> {
    operation.vet(zeroed(u64::from_le_bytes(len).try_into().unwrap_or(usize::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::mutations_of;

    #[test]
    fn no_announcement_causes_a_panic() {
        let layout = Layout { dtype: burn_std::DType::I16, shape: vec![3, 2].into(), byte_len: 12 };
        let pieces: Vec<Announced> = vec![Err(TensorError::new("gone")), Ok(layout.clone())];
        mutations_of(&postcard::to_stdvec(&pieces).unwrap(), |bytes| {
            HostTensor::zeroed(announced_to(1, bytes, 0)??)
        });
        mutations_of(&size_of_piece(&Ok(HostTensor::zeroed(layout.clone()).unwrap())), |bytes| {
            HostTensor::zeroed(resized(&layout, bytes.first_chunk().unwrap_or(&[0xff; 16])))
        });
    }
}
