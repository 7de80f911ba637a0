//! Collectives that combine payloads.

use burnring_core::{CommResult, DeviceBuffer, Rank, ReduceOp};
use burnring_ir::TensorError;

use crate::call::{Offer, Operation, Reducer, Signature, even_shares, split};
use crate::on_card::{CardTensor, Collective, Operand};
use crate::payload::{HostTensor, Input, Layout};
use crate::pending::Output;
use crate::{Payload, Pending, ProcessGroup};

impl ProcessGroup {
    /// Combines every rank's `value`, element by element, and gives all ranks the same bits.
    ///
    /// Floats are rounded after each step, but a mean of f16 is summed as f32. For bools, `Min`
    /// gives whether all are true and `Max` whether any is. Quantized tensors are refused.
    #[track_caller]
    pub fn all_reduce<T: Payload>(&self, value: T, op: ReduceOp) -> CommResult<T> {
        let value = Operand::new(value, &self.member);
        self.call("all_reduce", |operation| all_reduce(operation, value, op)?.finish())
    }

    /// [`all_reduce`](Self::all_reduce) without blocking.
    #[track_caller]
    pub fn all_reduce_async<T: Payload>(&self, value: T, op: ReduceOp) -> Pending<T> {
        let value = Operand::new(value, &self.member);
        self.queue_async("all_reduce", move |operation| all_reduce(operation, value, op))
    }

    /// Combines every rank's `value`, and gives the result to `root` alone.
    #[track_caller]
    pub fn reduce<T: Payload>(&self, value: T, op: ReduceOp, root: Rank) -> CommResult<Option<T>> {
        let value = Operand::new(value, &self.member);
        self.call("reduce", |operation| reduce(operation, value, op, root)?.finish())
    }

    /// [`reduce`](Self::reduce) without blocking.
    #[track_caller]
    pub fn reduce_async<T: Payload>(
        &self,
        value: T,
        op: ReduceOp,
        root: Rank,
    ) -> Pending<Option<T>> {
        let value = Operand::new(value, &self.member);
        self.queue_async("reduce", move |operation| reduce(operation, value, op, root))
    }

    /// Combines every rank's `value`, and gives each rank its share of the rows (dimension 0). The
    /// first `rows % world_size` ranks get one more than the others.
    #[track_caller]
    pub fn reduce_scatter<T: Payload>(&self, value: T, op: ReduceOp) -> CommResult<T> {
        let value = Operand::new(value, &self.member);
        self.call("reduce_scatter", |operation| reduce_scatter(operation, value, op)?.finish())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) without blocking.
    #[track_caller]
    pub fn reduce_scatter_async<T: Payload>(&self, value: T, op: ReduceOp) -> Pending<T> {
        let value = Operand::new(value, &self.member);
        self.queue_async("reduce_scatter", move |operation| reduce_scatter(operation, value, op))
    }

    /// [`all_reduce`](Self::all_reduce) for tensors that are packed into one buffer, which a backend
    /// may reduce on its device. If a rank's device fails, all ranks get an error of kind
    /// [`ErroredInput`](burnring_core::ErrorKind::ErroredInput), and the group stays usable.
    #[track_caller]
    pub fn all_reduce_packed(
        &self,
        buffer: Box<dyn DeviceBuffer>,
        op: ReduceOp,
    ) -> CommResult<Box<dyn DeviceBuffer>> {
        self.call("all_reduce_packed", |operation| all_reduce_packed(operation, buffer, op))
    }

    /// [`all_reduce_packed`](Self::all_reduce_packed) without blocking.
    #[track_caller]
    pub fn all_reduce_packed_async(
        &self,
        buffer: Box<dyn DeviceBuffer>,
        op: ReduceOp,
    ) -> Pending<Box<dyn DeviceBuffer>> {
        self.call_async("all_reduce_packed", move |operation| {
            all_reduce_packed(operation, buffer, op)
        })
    }
}

fn all_reduce<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    op: ReduceOp,
) -> CommResult<Output<T>> {
    if let Some(queued) = value.queue(operation, Collective::Reduce(op, None))? {
        return Ok(queued.only());
    }
    let (input, placement) = value.take(operation.scope());
    operation.give(combine(operation, input, op, None)?, &placement).map(Output::Ready)
}

fn reduce<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    op: ReduceOp,
    root: Rank,
) -> CommResult<Output<Option<T>>> {
    operation.require_root(root)?;
    if let Some(queued) = value.queue(operation, Collective::Reduce(op, Some(root)))? {
        return Ok(queued.map(|mut outputs| outputs.pop()));
    }
    let (input, placement) = value.take(operation.scope());
    let is_root = operation.rank() == root;
    Ok(Output::Ready(match combine(operation, input, op, Some(root))? {
        Ok(_) if !is_root => None,
        output => Some(operation.give(output, &placement)?).filter(|_| is_root),
    }))
}

fn combine(
    operation: &Operation,
    input: Input,
    op: ReduceOp,
    root: Option<Rank>,
) -> CommResult<Input> {
    let mut input = input.and_then(HostTensor::made_writable);
    let signature = Signature::new(Offer::of(&input)).op(op).root(root);
    let faults = match &mut input {
        Ok(tensor) => {
            let reducer = operation.vet(Reducer::new(tensor.layout.dtype, op))?;
            operation.attempt(&signature, |backend, call| {
                reducer.reduce(backend, call, &mut tensor.bytes, root)
            })?
        }
        Err(_) => operation.attempt(&signature, |_, _| Ok(()))?,
    };
    Ok(faults.map_or(input, |faults| Err(faults.first)))
}

fn reduce_scatter<T: Payload>(
    operation: &Operation,
    value: Operand<T>,
    op: ReduceOp,
) -> CommResult<Output<T>> {
    if let Some(queued) = value.queue(operation, Collective::ReduceScatter(op))? {
        return Ok(queued.only());
    }
    let (input, placement) = value.take(operation.scope());
    let signature = Signature::new(Offer::of(&input)).op(op);
    let (faults, output) = match input {
        Ok(HostTensor { layout, bytes }) => {
            let reducer = operation.vet(Reducer::new(layout.dtype, op))?;
            operation
                .require(!layout.shape.is_empty(), || "a scalar has no rows to share out".into())?;
            let row_len = layout.byte_len / layout.rows().max(1);
            let mut shares = even_shares(layout.rows(), operation.size());
            let inputs = split(&bytes, shares.clone().map(|rows| rows * row_len));
            let rows = shares.nth(operation.rank()).unwrap_or(0);
            let mut output =
                operation.vet(HostTensor::zeroed(layout.with_rows(rows, rows * row_len)))?;
            let faults = operation.attempt(&signature, |backend, call| {
                reducer.reduce_scatter(backend, call, &inputs, &mut output.bytes)
            })?;
            (faults, Ok(output))
        }
        errored => (operation.attempt(&signature, |_, _| Ok(()))?, errored),
    };
    operation.give(faults.map_or(output, |faults| Err(faults.first)), &placement).map(Output::Ready)
}

fn all_reduce_packed(
    operation: &Operation,
    mut buffer: Box<dyn DeviceBuffer>,
    op: ReduceOp,
) -> CommResult<Box<dyn DeviceBuffer>> {
    let (dtype, byte_len) = (buffer.dtype(), buffer.byte_len());
    let reducer = operation.vet(Reducer::new(dtype, op))?;
    let layout = Layout { dtype, shape: vec![byte_len / dtype.size()].into(), byte_len };
    if let Some(memory) = buffer.on_card() {
        let (card, input) = (memory.card(), CardTensor { layout: layout.clone(), buffer: memory });
        if let Some(sum) =
            operation.on_card(Collective::Reduce(op, None), &[input], (card, None))?
        {
            if !sum[0].buffer.ready().is_some_and(|done| buffer.order_after(done.clone())) {
                operation.member().synchronize()?;
                buffer.wait(operation.timeout)?;
            }
            return Ok(buffer);
        }
    }
    let signature = |fault: Option<TensorError>| match fault {
        Some(error) => Signature::new(Offer::Errored(error.on_rank(operation.job_rank()))).op(op),
        None => Signature::of(layout.clone()).op(op),
    };
    let mut fault = None;
    operation.round(&signature(buffer.wait(operation.timeout).err()), |backend, call| {
        if operation.size() == 1 && backend.checks_calls() {
            // The buffer is its own sum, and need not leave its device.
            return backend.barrier(call);
        }
        reducer.all_reduce_device(backend, call, &mut *buffer).or_else(|error| {
            fault = error.tensor_error().cloned();
            if fault.is_some() { Ok(()) } else { Err(error) }
        })
    })?;
    // A device can fail after the handshake, and the others have then summed zeros in its place.
    operation.round(&signature(fault), |backend, call| match backend.checks_calls() {
        true => backend.barrier(call),
        false => Ok(()),
    })?;
    Ok(buffer)
}
