//! Machines on which something is missing.

use std::path::PathBuf;

use burnring_group::DistributedBackend;
use burnring_testkit::skip_unavailable;

use crate::harness::{
    assert_says, build, double, isolated, on_double, on_double_with, refusal, set,
};

fn library_with_nothing() -> PathBuf {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("empty.rs"), "").unwrap();
    build(&folder.path().join("empty.rs"))
}

#[test]
fn the_version_needs_no_driver_and_either_name_will_do() {
    isolated(&[("libnccl.so", double())], &[], &[], || {
        set("version", "22703");
        match DistributedBackend::NCCL.version().unwrap().as_str() {
            "2.27.3" => assert!(DistributedBackend::NCCL.is_available()),
            _ => skip_unavailable("NCCL as libnccl.so", "this machine has a libnccl.so.2"),
        }
    });
}

#[test]
fn a_missing_nccl_is_named_with_its_package() {
    isolated(&[], &[], &[], || match DistributedBackend::NCCL.is_available() {
        true => skip_unavailable("a machine without NCCL", "this one has it"),
        false => assert_says(refusal(), &["libnccl.so.2: cannot open", "libnccl2"]),
    });
}

#[test]
fn a_missing_driver_is_named() {
    isolated(&[("libnccl.so.2", double())], &[], &[], || match burnring_nccl::card_for(0) {
        Err(error) if error.to_string().contains("cannot be loaded") => {
            assert_says(refusal(), &["libcuda.so.1: cannot open", "NVIDIA's driver"]);
        }
        _ if std::path::Path::new("/proc/driver/nvidia").exists() => {
            skip_unavailable("a machine without CUDA", "this one has it");
        }
        other => panic!("{other:?}"),
    });
}

#[test]
fn a_missing_function_is_named() {
    let empty = library_with_nothing();
    isolated(&[("libnccl.so.2", &empty), ("libcuda.so.1", &empty)], &[], &[], || {
        assert_says(refusal(), &["this NCCL has no ncclGetVersion", "2.27"]);
        assert_says(burnring_nccl::card_for(0).unwrap_err(), &["driver has no cuInit"]);
    });
}

#[test]
fn an_old_nccl_is_refused() {
    on_double(|| {
        set("version", "22606");
        assert_says(refusal(), &["NCCL 2.26.6 is too old", "2.27.0 or later"]);
    });
}

#[test]
fn a_machine_with_no_visible_card_is_told_so() {
    on_double(|| {
        set("cards", "0");
        assert_says(refusal(), &["no CUDA-capable device", "CUDA_VISIBLE_DEVICES"]);
    });
}

#[test]
fn a_setting_that_makes_nccl_block_is_refused() {
    on_double_with(&[("NCCL_COMM_BLOCKING", "1")], || {
        assert_says(refusal(), &["NCCL_COMM_BLOCKING", "unset it"]);
    });
}
