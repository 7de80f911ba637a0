//! `burnring doctor` on real processes.

use serde_json::json;

use crate::support::*;

#[test]
fn with_no_launcher_it_describes_the_machine() {
    let libraries = tempfile::tempdir().unwrap();
    let nccl = libraries.path().join("libnccl.so.2");
    std::fs::write(&nccl, "").unwrap();
    let job = finish(burnring("doctor").env("LD_LIBRARY_PATH", libraries.path())).success();
    let text = String::from_utf8(job.stdout).unwrap();
    for expected in ["launcher       none", "127.0.0.1/8 on lo", nccl.to_str().unwrap(), "one rank"]
    {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn every_pair_is_measured_on_both_transports() {
    for transport in ["shm", "tcp"] {
        let mut command = burnring("doctor -n 3 --json");
        let report = finish(command.env("BURNRING_TRANSPORT", transport)).success().json();
        assert_eq!((&report["version"], &report["host_of_rank"]), (&json!(1), &json!([0, 0, 0])));
        assert_eq!(report["machines"][0]["launcher"], "burnring run");
        let pairs = report["pairs"].as_array().unwrap();
        let ranks: Vec<_> = pairs.iter().map(|pair| &pair["ranks"]).collect();
        assert_eq!(json!(ranks), json!([[0, 1], [0, 2], [1, 2]]));
        for pair in pairs {
            assert_eq!(pair["transport"], transport);
            assert!(pair["latency_us"].as_f64().unwrap() > 0.0);
            assert!(pair["bandwidth_gb_s"].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn when_no_group_forms_it_fails_and_still_describes_the_machine() {
    let mut command = burnring("doctor --json");
    command.envs([("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
    let job = finish(command.env("MASTER_PORT", free_port()).env("BURNRING_CONNECT_TIMEOUT", "1"));
    assert_eq!(job.code, Some(1));
    assert!(job.json()["error"].as_str().unwrap().contains("rank 1"), "{}", job.stderr);
    assert_eq!(job.json()["machines"][0]["addresses"][0]["ip"], "127.0.0.1");
}

#[test]
fn vulkan_devices_are_listed_as_vulkaninfo_lists_them() {
    let Ok(listing) = std::process::Command::new("vulkaninfo").arg("--summary").output() else {
        return burnring_testkit::skip("the Vulkan inventory", "apt-get install vulkan-tools");
    };
    let listing = String::from_utf8_lossy(&listing.stdout);
    let report = finish(&mut burnring("doctor --json")).success().json();
    let gpus = report["machines"][0]["vulkan"].as_array().unwrap();
    assert_eq!(gpus.len(), listing.matches("deviceName").count(), "{listing}");
    for gpu in gpus {
        for field in ["name", "uuid"] {
            assert!(listing.contains(gpu[field].as_str().unwrap()), "{gpu} in {listing}");
        }
        assert!(gpu["memory_bytes"].as_u64().unwrap() > 0);
    }
    let software = gpus.iter().filter(|gpu| gpu["kind"] == "software");
    assert_eq!(software.count(), listing.matches("DEVICE_TYPE_CPU").count());
}

#[test]
fn with_no_vulkan_driver_it_says_so() {
    let job = finish(burnring("doctor --json").env("VK_ICD_FILENAMES", "/dev/null")).success();
    let machine = &job.json()["machines"][0];
    assert_eq!(machine["vulkan"], json!([]));
    assert!(machine["vulkan_problem"].as_str().unwrap().contains("installed"), "{machine}");
}

#[test]
fn it_tells_which_of_the_cuda_toolkit_s_files_are_there() {
    let toolkit = tempfile::tempdir().unwrap();
    let text = || {
        let job = finish(burnring("doctor").env("CUDA_PATH", toolkit.path())).success();
        String::from_utf8(job.stdout).unwrap()
    };
    assert!(text().contains("no nvvm/libdevice/libdevice.10.bc in CUDA_PATH="), "{}", text());
    let libdevice = toolkit.path().join("nvvm/libdevice/libdevice.10.bc");
    std::fs::create_dir_all(libdevice.parent().unwrap()).unwrap();
    std::fs::write(&libdevice, "").unwrap();
    assert!(text().contains(&format!("default: {}", libdevice.display())), "{}", text());
}
