//! NCCL's own settings, which it takes only from the environment, once in each process.

#![allow(unsafe_code)]

use std::env::{var, var_os};
use std::sync::Once;

use burnring_core::{Bootstrap, CommError, CommResult, ErrorKind};

/// Refuses what would let NCCL hang.
pub(crate) fn check() -> CommResult<()> {
    if var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim().parse() == Ok(1)) {
        let message = "NCCL_COMM_BLOCKING=1 would let NCCL hang when a rank is lost: unset it";
        return Err(CommError::new(ErrorKind::InvalidSetting, message));
    }
    Ok(())
}

/// Passes on the job's interface, unless NCCL is given its own.
pub(crate) fn prepare(group: &dyn Bootstrap) -> CommResult<()> {
    check()?;
    static INTERFACE: Once = Once::new();
    INTERFACE.call_once(|| {
        let is_given = var_os("NCCL_SOCKET_IFNAME").is_some_and(|value| !value.is_empty());
        if let Some(name) = group.interface_name().filter(|_| !is_given) {
            // The second sign asks for this very name, not for all that start with it.
            prepend(&format!("NCCL_SOCKET_IFNAME=={name}"));
            // NCCL prefers an interface's IPv4 address, and never takes IPv6's loopback.
            let address = group.local_address();
            if address.is_ipv6() && !address.is_loopback() && var_os("NCCL_SOCKET_FAMILY").is_none()
            {
                prepend("NCCL_SOCKET_FAMILY=AF_INET6");
            }
        }
    });
    Ok(())
}

/// Puts `entry` at the start of the environment. `setenv` would free the old list while other threads
/// may be reading it, so this makes a new list and frees nothing.
#[cfg(target_os = "linux")]
fn prepend(entry: &str) {
    use std::ffi::{CString, c_char};
    use std::sync::atomic::{AtomicPtr, Ordering};

    unsafe extern "C" {
        safe static environ: AtomicPtr<*mut c_char>;
    }
    let Ok(entry) = CString::new(entry) else { return };
    let (mut entries, old) = (vec![entry.into_raw()], environ.load(Ordering::Acquire));
    if !old.is_null() {
        // SAFETY: The list ends with null. Changing it while another thread reads it is what
        // `set_var` forbids its callers.
        let old = (0..).map(|index| unsafe { *old.add(index) });
        entries.extend(old.take_while(|entry| !entry.is_null()));
    }
    entries.push(std::ptr::null_mut());
    environ.store(entries.leak().as_mut_ptr(), Ordering::Release);
}

/// NCCL is made for Linux.
#[cfg(not(target_os = "linux"))]
fn prepend(entry: &str) {
    burnring_core::warn(format_args!("set {entry} for NCCL to use this job's interface"));
}
