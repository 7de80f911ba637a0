//! Distributed training for Burn: what torch.distributed is to PyTorch.
//!
//! Every process runs the same program and holds a [`ProcessGroup`]:
//!
//! ```
//! use burnring::{ProcessGroup, ReduceOp};
//!
//! let group = ProcessGroup::from_env()?;
//! let total = group.all_reduce(vec![group.rank() as f32 + 1.0], ReduceOp::Sum)?;
//! println!("rank {} of {} got {total:?}", group.rank(), group.world_size());
//! # assert_eq!(total, [1.0]);
//! # Ok::<(), burnring::CommError>(())
//! ```
//!
//! Start it with `burnring run -n 4 -- PROGRAM`, `torchrun`, `mpirun` or `srun`. On its own it is a
//! group of one. To train a model, begin with the module `train`.
//!
//! These pages give the contract of each call. The manual, in the repository's `docs` folder, has a
//! tutorial and guides by task.
//!
//! # Features
//!
//! With no features, groups work on [`TensorData`] and slices, over TCP and shared memory, and only
//! `burn-std` of Burn is compiled.
//!
//! | Feature | Gives | Adds |
//! |---|---|---|
//! | `burn` | Collectives on `burn::Tensor`, on any Burn device | `device`, `pack`, `unpack` |
//! | `cpu` (default) | Burn's Flex backend | |
//! | `train` (default) | The trainer, parallel strategies and checkpoints | `train`, `plan`, `sharding`, `parallel`, `pipeline`, `checkpoint` |
//! | `learner` | Burn's `Learner` on several processes | `learner` |
//! | `wgpu` | GPUs of any maker, which `device` then picks | With `router`, `router::wgpu` |
//! | `vulkan` | Direct copies between those GPUs and the group's memory | `probe::VulkanGpu`, `probe::GpuKind` |
//! | `cuda` | Burn's CUDA backend, whose tensors stay on the GPU in collectives | |
//! | `nccl` | The NCCL backend, also for another framework's CUDA memory | `nccl` |
//! | `mpi`, `gloo` | Backends over those libraries: see [`DistributedBackend`] | |
//! | `router` | One program on devices in any process | `router` |
//! | `gateway` | `burn::Tensor` on the router's devices | `router::Gateway` |
//! | `testkit` | Tests on several ranks, and the conformance suites | `testkit` |

// On docs.rs, each item is marked with the feature that it needs.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "router")]
pub mod router;
#[cfg(feature = "train")]
pub mod train;

#[cfg(feature = "learner")]
pub use burnring_train::learner;
#[cfg(feature = "train")]
pub use burnring_train::{checkpoint, parallel, pipeline, plan, sharding};

pub use burnring_core::{
    Backend, CommError, CommResult, Counters, DeviceBuffer, ErrorKind, Rank, ReduceOp, Store,
    WorldSize,
};
#[cfg(feature = "burn")]
#[doc(inline)]
pub use burnring_device as device;
pub use burnring_group::{
    BackendType, Communicator, DType, DistributedBackend, Element, Mesh, Payload, Pending,
    ProcessGroup, Settings, SharedBuffer, TcpComm, TensorData, bf16, f16,
};
#[cfg(feature = "burn")]
pub use burnring_group::{pack, unpack};
pub use burnring_ir::{Handle, TensorError};
#[cfg(feature = "testkit")]
pub use burnring_testkit as testkit;

/// What a program needs if it has CUDA memory of its own.
#[cfg(feature = "nccl")]
pub mod nccl {
    pub use burnring_nccl::{CudaBuffer, card_count, card_for};
}

/// For authors of transports, backends and device memory.
///
/// | You have | Implement | Register it with |
/// |---|---|---|
/// | A way to move bytes between two ranks | [`Transport`](extend::Transport) and [`Link`](extend::Link) | [`register_transport`](extend::register_transport) |
/// | A library of whole collectives | [`Backend`], or [`Library`](extend::Library) if it lacks some | [`register_backend`](extend::register_backend) |
/// | A library that queues collectives on a card | [`CardBackend`](extend::CardBackend) | [`register_card_backend`](extend::register_card_backend) |
/// | Memory on a device | [`DeviceMemory`](extend::DeviceMemory) and [`DeviceBuffer`] | [`register_device_memory`](extend::register_device_memory) |
///
/// The repository has a guide, `docs/writing-a-backend.md`, and a crate to copy,
/// `examples/custom-backend`. The suites in `testkit::conformance` check the result.
pub mod extend {
    pub use burnring_core::{
        AnyTensor, Backend, Bootstrap, Call, CardBackend, CardBuffer, CardId, CardStream, Composed,
        DeviceBuffer, DeviceMemory, Event, Interest, Lender, Library, Link, LinkCost, PIECE_LEN,
        RawSocket, Reduction, Transport, Wakeup, Work, device_memory_for, register_device_memory,
        through_host, wait_for,
    };
    pub use burnring_group::{
        DeviceTensor, register_backend, register_card_backend, register_transport,
    };
}

/// `burnring bench` and `burnring doctor` as library calls, for any transport or backend.
pub mod probe {
    pub use burnring_probe::{
        Address, BenchOptions, BenchReport, Collective, CudaToolkit, DoctorReport, Library,
        Machine, Measurement, Pair, bench, bench_with_progress, doctor,
    };
    #[cfg(feature = "vulkan")]
    pub use burnring_probe::{GpuKind, VulkanGpu};
}
