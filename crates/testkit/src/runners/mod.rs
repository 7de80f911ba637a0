//! The suite that every runner and every channel must pass, the built-in ones too.
//!
//! ```no_run
//! # use burn_flex::{Flex as MyBackend, FlexDevice as MyDevice};
//! # use burnring_router::{Channel, RouterDevice, Runner};
//! # use burnring_testkit::runners;
//! let devices = [(); 2].map(|()| RouterDevice::local(Runner::new::<MyBackend>(MyDevice)));
//! runners::check::<Channel>(&devices, &runners::Options::new().tolerance(1e-4));
//! ```
//!
//! Each check panics if it fails, and says what was wrong. No other thread may use the devices
//! meanwhile, since the checks count their tensors.

mod compare;
mod graphs;
mod moves;
mod operations;

use burn_backend::quantization::{QuantScheme, QuantStore};
use burn_backend::{BoolStore, DType};
use burnring_router::{Router, RunnerChannel, RunnerClient, client};

/// Runs the whole suite on `devices` of the channel `C`. Give it two or more, so that tensors move.
pub fn check<C: RunnerChannel>(devices: &[C::Device], options: &Options) {
    check_moves::<C>(devices, options);
    devices.iter().for_each(|device| check_operations::<C>(device, options));
    check_graphs::<C>(devices, options);
}

/// Checks that every operation of Burn, backward ones included, gives on `device` what it gives on
/// Flex, in each dtype.
pub fn check_operations<C: RunnerChannel>(device: &C::Device, options: &Options) {
    without_leaks::<C>(std::slice::from_ref(device), "the operations", || {
        operations::check::<Router<C>>(device, options);
    });
}

/// Checks that tensors of each dtype, and their errors, move unchanged between each two `devices`.
pub fn check_moves<C: RunnerChannel>(devices: &[C::Device], options: &Options) {
    assert!(devices.len() >= 2, "moves need two devices or more, not {}", devices.len());
    without_leaks::<C>(devices, "the moves", || moves::check::<C>(devices, options));
}

/// Runs seeded random graphs of operations on random `devices`, and makes some operations panic.
///
/// Exactly the tensors that depend on those must be errored, each with its root cause. All others
/// must have the values that Flex gives, and no handle may remain.
pub fn check_graphs<C: RunnerChannel>(devices: &[C::Device], options: &Options) {
    assert!(!devices.is_empty(), "graphs need a device");
    for seed in options.seeds.clone() {
        without_leaks::<C>(devices, &format!("the graph of seed {seed}"), || {
            graphs::check::<C>(devices, seed, options);
        });
    }
}

/// What the devices under test can do. The default asks for everything, and for Flex's exact bits.
#[derive(Clone, Debug)]
pub struct Options {
    tolerance: f64,
    dtypes: Vec<DType>,
    left_out: Vec<String>,
    seeds: std::ops::Range<u64>,
    all_reduce: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, QFloat, U8, U16, U32, U64};
        let mut dtypes = vec![F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
        let quantized = QuantScheme::default().with_store(QuantStore::Native);
        dtypes.extend([Bool(BoolStore::Native), QFloat(quantized)]);
        Self { tolerance: 0.0, dtypes, left_out: Vec::new(), seeds: 0..200, all_reduce: true }
    }

    /// Lets a computed float differ from Flex's `x` by `tolerance × (1 + |x|)`. A dtype too coarse
    /// for that gets 16 times its epsilon. Moves must still be exact.
    #[must_use]
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Checks only these dtypes. Any `Bool` stands for the device's own, and a `QFloat` is checked in
    /// moves. Casts and graphs use `F32`, `I32` and `U32` in any case.
    #[must_use]
    pub fn dtypes(self, dtypes: impl IntoIterator<Item = DType>) -> Self {
        Self { dtypes: dtypes.into_iter().collect(), ..self }
    }

    /// Leaves out operations that the backend lacks, by the names of Burn's methods, such as
    /// `deform_conv2d_backward`.
    #[must_use]
    pub fn without_operations(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { left_out: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Leaves all-reduces out of the graphs, for a channel that has none.
    #[must_use]
    pub fn without_all_reduce(self) -> Self {
        Self { all_reduce: false, ..self }
    }

    /// Runs one graph for each of these seeds. The default is `0..200`.
    #[must_use]
    pub fn seeds(self, seeds: std::ops::Range<u64>) -> Self {
        Self { seeds, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

fn without_leaks<C: RunnerChannel>(devices: &[C::Device], what: &str, check: impl FnOnce()) {
    let count = |device| {
        let count = client::<C>(device).live_handles();
        count.unwrap_or_else(|error| panic!("{} has failed: {error}", C::name(device)))
    };
    let before: Vec<usize> = devices.iter().map(count).collect();
    check();
    let after: Vec<usize> = devices.iter().map(count).collect();
    assert_eq!(after, before, "handles remain on the devices after {what}");
}
