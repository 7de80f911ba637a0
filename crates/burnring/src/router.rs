//! One program on devices of any kind, in its own process or in workers on other hosts.
//!
//! ```
//! use burnring::TensorData;
//! use burnring::router::burn::backend::ops::FloatTensorOps;
//! use burnring::router::{Router, RouterDevice, cpu};
//!
//! let (first, second) = (RouterDevice::local(cpu()), RouterDevice::local(cpu()));
//! let x = <Router>::float_from_data(TensorData::from([1.0f32, 2.0]), &first);
//! let broken = <Router>::float_to_device(x.clone().fail("bad kernel"), &second);
//! let doubled = <Router>::float_add(x.clone(), x);
//!
//! assert_eq!(broken.into_data().unwrap_err().root_cause(), "bad kernel");
//! assert_eq!(doubled.into_data()?, TensorData::from([2.0f32, 4.0]));
//! # Ok::<(), burnring::TensorError>(())
//! ```

pub use burnring_cpu::{Flex, FlexDevice, cpu};
#[cfg(feature = "gateway")]
pub use burnring_gateway::{Gateway, GatewayOptions, GatewayServer};
pub use burnring_router::{
    Bridge, Channel, Client, DeviceLoss, HostBridge, MovingTensor, MultiBackendBridge, Router,
    RouterDevice, RouterTensor, Runner, RunnerChannel, RunnerClient, TensorHandle, Workers, burn,
    client, new_id, serve,
};
#[cfg(feature = "wgpu")]
pub use burnring_wgpu::runner as wgpu;
