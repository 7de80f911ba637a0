use burnring_testkit::conformance::{check_backend, check_group, check_transport};

use crate::{TRANSPORTS, over};

#[test]
#[cfg(target_os = "linux")]
fn shared_memory_conforms() {
    check_transport("shm");
}

#[test]
fn tcp_conforms() {
    check_transport("tcp");
}

#[test]
fn the_native_backend_conforms() {
    check_backend("native");
}

#[test]
fn real_processes_conform() {
    for transport in TRANSPORTS {
        over(transport, 3).on_processes(|group| check_group(&group));
    }
}
