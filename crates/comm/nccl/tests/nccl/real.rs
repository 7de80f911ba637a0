//! The real NCCL, which `BURNRING_TEST_NCCL` names by the folder above its `lib` and `include`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::PathBuf;

use burnring_group::DistributedBackend;
use burnring_testkit::skip;
use libloading::Library;

use crate::framework::{Card, sum};
use crate::harness::{assert_says, double, isolated, ranks};

/// With the double as its driver, NCCL gets as far as its first call to CUDA.
#[test]
fn the_real_library_loads_listens_on_loopback_and_explains_its_failure() {
    let Some(prefix) = std::env::var_os("BURNRING_TEST_NCCL").map(PathBuf::from) else {
        return skip("the real NCCL", "conda-forge's nccl, with its prefix in BURNRING_TEST_NCCL");
    };
    isolated(&[("libcuda.so.1", double())], &[&prefix.join("lib")], &[], || {
        let header = std::fs::read_to_string(prefix.join("include/nccl.h")).unwrap();
        let number = |part| {
            let name = format!("#define NCCL_{part} ");
            header.lines().find_map(|line| line.strip_prefix(&name)).unwrap()
        };
        let version = ["MAJOR", "MINOR", "PATCH"].map(number).join(".");
        assert_eq!(DistributedBackend::NCCL.version().unwrap(), version);

        ranks(1).on_threads(|group| {
            let error = sum(&group, &Card::of(&group)).unwrap_err();
            assert_says(error, &["ncclCommInitRankConfig failed with a CUDA error: Cuda failure"]);
        });

        let mut id = [0_u8; 128];
        // SAFETY: The library is loaded already, and that is the function's type.
        unsafe {
            let nccl = Library::new("libnccl.so.2").unwrap();
            let listen = nccl.get::<extern "C" fn(&mut [u8; 128]) -> c_int>("ncclGetUniqueId");
            assert_eq!(listen.unwrap()(&mut id), 0);
        }
        // An id has the socket address of its listener: a family, a port and an IPv4 address.
        let is_loopback = |bytes: &[u8]| matches!(bytes, [2, 0, _, _, 127, 0, 0, 1]);
        assert!(id.windows(8).any(is_loopback), "{id:?}");
    });
}
