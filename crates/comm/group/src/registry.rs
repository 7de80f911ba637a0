//! The transports and backends that settings can name.

use std::collections::BTreeMap;
use std::sync::Arc;

use burnring_core::{Backend, Bootstrap, CommError, CommResult, ErrorKind, Transport};
use parking_lot::Mutex;

use crate::{BackendType, DistributedBackend};

pub(crate) type Opener<T> = Arc<dyn Fn(Arc<dyn Bootstrap>) -> CommResult<Box<T>> + Send + Sync>;

static TRANSPORTS: Registry<dyn Transport> =
    Registry::new("transport", "BURNRING_TRANSPORT", &["auto", "shm", "tcp"], &[]);
static BACKENDS: Registry<dyn Backend> =
    Registry::new("backend", "BURNRING_BACKEND", &["native"], &["gloo", "mpi", "nccl"]);

/// Lets `BURNRING_TRANSPORT` and [`Settings::transport`](crate::Settings::transport) choose a
/// transport by `name`, in any case. Pairs of ranks that it does not reach use the built-in ones.
///
/// Every rank calls `open` once, when it joins a job. A later registration replaces an earlier one.
pub fn register_transport(
    name: &str,
    open: impl Fn(Arc<dyn Bootstrap>) -> CommResult<Box<dyn Transport>> + Send + Sync + 'static,
) -> CommResult<()> {
    TRANSPORTS.insert(name, Arc::new(open))
}

/// Lets `BURNRING_BACKEND` and [`Settings::backend`](crate::Settings::backend) choose a backend by
/// `name`, in any case.
///
/// Every member calls `open` once for each group, subgroups too. A later registration replaces an
/// earlier one.
pub fn register_backend(
    name: &str,
    open: impl Fn(Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> + Send + Sync + 'static,
) -> CommResult<()> {
    BACKENDS.insert(name, Arc::new(open))
}

/// `None` stands for a built-in one.
pub(crate) fn transport(name: &str) -> CommResult<Option<Opener<dyn Transport>>> {
    TRANSPORTS.find(name)
}

/// `None` stands for the native one.
pub(crate) fn backend(name: &str) -> CommResult<Option<Opener<dyn Backend>>> {
    match library(name) {
        Some(library) => library.opener().map(Some),
        None => BACKENDS.find(name),
    }
}

/// The built-in library that `name` stands for, unless a registration has taken its place.
pub(crate) fn library(name: &str) -> Option<DistributedBackend> {
    let mut all = DistributedBackend::ALL.iter().copied();
    let library = all.find(|library| BackendType::from(*library) == BackendType::named(name));
    library.filter(|_| !BACKENDS.openers.lock().contains_key(name))
}

struct Registry<T: ?Sized> {
    noun: &'static str,
    variable: &'static str,
    built_in: &'static [&'static str],
    /// Also built in, but a registration may replace them.
    libraries: &'static [&'static str],
    openers: Mutex<BTreeMap<String, Opener<T>>>,
}

impl<T: ?Sized> Registry<T> {
    const fn new(
        noun: &'static str,
        variable: &'static str,
        built_in: &'static [&'static str],
        libraries: &'static [&'static str],
    ) -> Self {
        Self { noun, variable, built_in, libraries, openers: Mutex::new(BTreeMap::new()) }
    }

    fn insert(&self, name: &str, opener: Opener<T>) -> CommResult<()> {
        let (noun, name) = (self.noun, name.trim().to_lowercase());
        if name.is_empty() || self.built_in.contains(&name.as_str()) {
            return Err(invalid(format!(
                "a {noun} cannot be registered as {name:?}: pick another name"
            )));
        }
        self.openers.lock().insert(name, opener);
        Ok(())
    }

    fn find(&self, name: &str) -> CommResult<Option<Opener<T>>> {
        let openers = self.openers.lock();
        if self.built_in.contains(&name) || openers.contains_key(name) {
            return Ok(openers.get(name).cloned());
        }
        let registered = openers.keys().map(String::as_str);
        let names: Vec<_> =
            self.built_in.iter().chain(self.libraries).copied().chain(registered).collect();
        let Self { noun, variable, .. } = self;
        Err(invalid(format!("there is no {noun} {name:?}: {variable} takes {}", names.join(", "))))
    }
}

fn invalid(message: String) -> CommError {
    CommError::new(ErrorKind::InvalidSetting, message)
}
