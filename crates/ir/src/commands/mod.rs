//! What a driver and its workers say to each other.
//!
//! A [`Batch`] is a version and then [`Message`]s in postcard. A tensor's bytes never pass through
//! the serialiser: its message only says that they travel [beside](Bulk::Beside) the batch.

mod batch;

use burn_ir::{OperationIr, TensorId, TensorIr};
use serde::{Deserialize, Serialize};

use crate::TensorError;
pub use batch::{Batch, DecodeError, decode, decode_one, encode_one};

/// The version of the stream. It changes with these types, and with Burn's `OperationIr`.
pub const VERSION: u32 = 1;

/// One thing that a process says to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "most messages are operations")]
pub enum Message {
    /// Work for one of the worker's devices, which does its commands in order.
    Command {
        /// The device's place among the worker's.
        device: usize,
        /// The work.
        command: Command,
    },
    /// What a [`Read`](Command::Read), a [`Sync`](Command::Sync) or a transfer has produced.
    Deliver {
        /// The ticket that the command named.
        ticket: TensorId,
        /// The value.
        bulk: Bulk,
    },
    /// A device has room for more commands.
    Done {
        /// The device's place among the worker's.
        device: usize,
        /// How many places in its queue have become free.
        places: usize,
    },
    /// A device is lost, though its worker goes on.
    DeviceLost {
        /// The device's place among the worker's.
        device: usize,
        /// The cause.
        error: TensorError,
    },
    /// Every member of a [`Collective`](Command::Collective) has called it.
    Reduce {
        /// The outputs of the members that are on this worker.
        outputs: Vec<TensorId>,
        /// Where the members are.
        team: Team,
        /// What the sum is divided by.
        divisor: usize,
    },
    /// A [`Collective`](Command::Collective) will not run.
    Cancel {
        /// The output of one member.
        output: TensorId,
        /// What it gets in place of a value.
        error: TensorError,
    },
    /// The driver has lost another worker. All then give the same cause.
    Lost {
        /// That worker.
        rank: usize,
        /// The cause.
        error: TensorError,
    },
    /// The last message from this process.
    Stop,
}

/// Work for a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "most commands are operations")]
pub enum Command {
    /// Runs one of Burn's operations.
    Operation(OperationIr),
    /// Makes a tensor of the driver's data.
    Upload {
        /// The new tensor.
        id: TensorId,
        /// Its value.
        bulk: Bulk,
    },
    /// Delivers a tensor to the driver.
    Read {
        /// The tensor.
        tensor: TensorIr,
        /// What the driver knows the answer by.
        ticket: TensorId,
    },
    /// One end of a move between two devices.
    Transfer(Transfer),
    /// This device's part in an all-reduce. It takes two places in the queue.
    Collective {
        /// What it contributes.
        input: TensorIr,
        /// The new tensor.
        output: TensorId,
    },
    /// Frees a tensor.
    Drop(TensorId),
    /// Seeds the device's random numbers.
    Seed(u64),
    /// Delivers the number of live handles to the driver, once all earlier commands are complete.
    Sync {
        /// What the driver knows the answer by.
        ticket: TensorId,
    },
}

/// The devices of an all-reduce. Those of one team run in order, and apart from all others.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Team {
    /// The driver's numbers for the devices, in order.
    pub devices: Vec<u32>,
    /// The ranks that have any of them, in order.
    pub ranks: Vec<usize>,
}

/// The two ends of a move. The new tensor's id is the ticket of the delivery between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transfer {
    /// Delivers a tensor to a rank.
    Send {
        /// The tensor.
        tensor: TensorIr,
        /// The rank of the device that it moves to.
        to: usize,
        /// The new tensor.
        id: TensorId,
    },
    /// Makes a tensor of what a rank delivers. Until then it is `NotInit`.
    Receive {
        /// The new tensor.
        id: TensorId,
        /// The rank that delivers it.
        from: usize,
    },
}

/// Stands for a tensor's data in a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Bulk {
    /// The data is the next that travels beside the batch.
    Beside,
    /// There is no data, for this reason.
    Errored(TensorError),
}
