//! `cargo xtask test-gpu` fails when it should.
#![cfg(target_os = "linux")]

use std::process::Command;

use burnring::testkit::skip;

/// Whether the program succeeded, and all that it wrote.
fn gpu_check(settings: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    command.args(["--adapter=0", "--only=moves"]).envs(settings.iter().copied());
    let output = command.output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8_lossy(&text).into_owned())
}

#[test]
fn with_no_adapter_it_says_what_to_install() {
    let drivers = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"];
    let (passed, text) = gpu_check(&drivers.map(|list| (list, "/no/such/driver.json")));

    assert!(!passed && text.contains("mesa-vulkan-drivers"), "{text}");
}

#[test]
fn a_validation_message_about_our_calls_fails_it() {
    // Told to give advice too, the layers object to the extensions that a device is opened with.
    let advice = ("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_BEST_PRACTICES_EXT");
    let (passed, text) = gpu_check(&[advice]);
    if text.contains("no GPU adapter") || text.contains("not validated") {
        return skip("validation", "apt-get install mesa-vulkan-drivers vulkan-validationlayers");
    }

    assert!(!passed && text.contains("the validation layers object to our calls"), "{text}");
}
