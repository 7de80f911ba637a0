//! The messages of Burn's remote protocol, whose types Burn keeps private.
//!
//! Each device has one WebSocket. A client's frame is a list of [`Request`]s in MessagePack, and a
//! server's is one [`Reply`]. Variants are known by name and fields by position.

use std::time::Duration;

use burn_backend::{DType, DTypeUsageSet, ExecutionError, ProfileToken, TensorData};
use burn_ir::{GraphBindings, GraphId, OperationIr, TensorId, TensorIr};
use burn_std::DeviceSettings;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u16 = 2;

/// Burn's client accepts no longer frame.
pub(crate) const MAX_FRAME_BYTES: usize = 1 << 30;

pub(crate) type RequestId = u64;
pub(crate) type MoveId = u64;

/// Which of the client's threads asked. A routed device keeps one order for all.
type Stream = IgnoredAny;

#[derive(Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all are of the large one")]
pub(crate) enum Request {
    Init(Hello),
    Task(Task),
    Close(IgnoredAny),
}

#[derive(Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: u16,
    _session: IgnoredAny,
    pub(crate) device: u32,
    #[serde(with = "serde_bytes")]
    pub(crate) token: Vec<u8>,
}

#[derive(Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all are of the large one")]
pub(crate) enum Task {
    RegisterOperation(Stream, OperationIr),
    RegisterTensor(Stream, TensorId, TensorData),
    ReadTensor(RequestId, Stream, TensorIr),
    SyncBackend(RequestId, Stream),
    Seed(u64),
    DTypeUsage(RequestId, DType),

    // The two halves of a move within one server.
    ExposeTensorLocal(Stream, TensorIr, MoveId),
    RegisterTensorLocal(Stream, MoveId, TensorId),

    // The two halves of a move between servers.
    ExposeTensorRemote(Stream, TensorIr, IgnoredAny, IgnoredAny, IgnoredAny),
    RegisterTensorRemote(Stream, IgnoredAny, TensorId),

    // From a client with Burn's `fusion`. An alias gives the new id first.
    RegisterAndExecuteGraph(Stream, GraphId, Vec<OperationIr>, GraphBindings),
    ExecuteGraph(Stream, GraphId, GraphBindings),
    RegisterAlias(Stream, TensorId, TensorId),

    ProfileStart(RequestId, Stream),
    ProfileEnd(RequestId, Stream, IgnoredAny, IgnoredAny),
    ProfileAbandon(Stream, IgnoredAny),
}

#[derive(Serialize)]
pub(crate) struct Reply(pub(crate) Answer, pub(crate) RequestId);

#[derive(Serialize)]
pub(crate) enum Answer {
    Init(Welcome),
    InitRefused(Refusal),
    ReadTensor(Result<TensorData, ExecutionError>),
    SyncBackend(Result<(), ExecutionError>),
    DTypeUsage(DTypeUsageSet),
    ProfileStart(Result<Option<ProfileToken>, ExecutionError>),
    ProfileEnd(Result<Option<Duration>, ExecutionError>),
}

#[derive(Serialize)]
pub(crate) struct Welcome {
    pub(crate) version: u16,
    pub(crate) settings: DeviceSettings,
    pub(crate) device_count: u32,
    /// Only a server on iroh has one.
    pub(crate) identity: Option<()>,
}

#[derive(Serialize)]
pub(crate) enum Refusal {
    Unauthorized,
    NoSuchDevice { device_count: u32 },
    IncompatibleProtocol { server_version: u16 },
}
