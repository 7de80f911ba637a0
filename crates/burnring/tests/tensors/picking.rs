//! The choice of a rank's device, where it needs no GPU.

use burn::prelude::*;
use burnring::ErrorKind;
use burnring::device::{Kind, Options, Route, describe};
use burnring::testkit::{conformance, on_threads};

#[test]
fn the_cpu_is_picked_by_name_and_conforms() {
    on_threads(3, |group| {
        let device = Options::new().kinds([" CPU ".parse().unwrap()]).pick(&group).unwrap();
        assert_eq!(device, Device::flex());
        assert_eq!(describe(&device.clone().autodiff()).to_string(), "the CPU");
        conformance::check_tensors(&group, &device);
    });
}

#[test]
fn a_wrong_name_or_number_of_names_says_what_would_do() {
    let error = "gpu".parse::<Kind>().unwrap_err().to_string();
    assert!(
        error.starts_with("\"gpu\" is no kind of device: use one of auto, cpu, wgpu"),
        "{error}"
    );
    assert_eq!("fast".parse::<Route>().unwrap_err().kind(), ErrorKind::InvalidSetting);
    on_threads(3, |group| {
        let error = Options::new().kinds([Kind::Cpu; 2]).pick(&group).unwrap_err();
        assert!(error.to_string().starts_with("2 devices are named for a group of 3"), "{error}");
    });
}
