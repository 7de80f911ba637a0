//! Devices that wgpu opens. Where there is no GPU, a software adapter stands in.

mod crossings;
mod faults;
#[cfg(feature = "train")]
mod resuming;
#[cfg(feature = "router")]
mod routed;

use std::process::Command;

use burn::prelude::*;
use burnring::device::{Adapter, Kind, Options, Route, adapters, describe, pick};
use burnring::testkit::{conformance, on_processes, on_threads, skip};
use burnring::{CommResult, ProcessGroup, ReduceOp, pack, unpack};
use burnring_wgpu::{Gpu, wgpu};

const ROUTES: [Route; 2] = [Route::Staged, Route::Auto];

fn adapter() -> Option<Adapter> {
    let adapter = adapters().into_iter().next();
    if adapter.is_none() {
        skip("a test on a wgpu adapter", "apt-get install mesa-vulkan-drivers");
    }
    adapter
}

/// The sum of `len` elements that are each one more than their rank.
fn sum_packed(group: &ProcessGroup, device: &Device, len: usize) -> CommResult<Tensor<1>> {
    let packed = pack(vec![Tensor::full([len], group.rank() as f32 + 1.0, device)])?;
    Ok(unpack(group.all_reduce_packed(packed, ReduceOp::Sum)?)?.remove(0))
}

#[track_caller]
fn assert_usable(group: &ProcessGroup, device: &Device) {
    assert_eq!(sum_packed(group, device, 2).unwrap().into_data(), [6.0_f32; 2].into());
}

fn with_wgpu(device: &Device, action: impl FnOnce(&wgpu::Device)) {
    if let Some(gpu) = Gpu::of(device) {
        action(gpu.wgpu_device());
    }
}

/// wgpu's answer is "Invalid usage flags".
fn make_invalid_call(device: &wgpu::Device) {
    let usage = wgpu::BufferUsages::empty();
    let unusable =
        wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: false };
    drop(device.create_buffer(&unusable));
}

/// Runs the calling test again with these variables. Returns its standard error, or `None` in that run.
fn again_with(variables: &[(&str, &str)]) -> Option<String> {
    const AGAIN: &str = "BURNRING_TEST_AGAIN";
    if std::env::var_os(AGAIN).is_some() {
        return None;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs(variables.iter().copied())
        .env(AGAIN, "1")
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{errors}");
    Some(errors)
}

#[test]
fn both_routes_conform_beside_a_cpu_with_no_word_from_the_validation_layers() {
    let Some(_) = adapter() else { return };
    let kinds = [Kind::Wgpu, Kind::Wgpu, Kind::Cpu];
    on_processes(3, |group| {
        let options = Options::new().kinds(kinds).validation(true);
        let device = options.route(ROUTES[group.rank() % 2]).pick(&group).unwrap();
        conformance::check_tensors(&group, &device);

        let description = describe(&device);
        assert_eq!(description.kind, Some(kinds[group.rank()]));
        let ours = description.validation.iter().flatten().filter(|message| message.is_ours);
        assert_eq!(ours.map(|message| &message.text).collect::<Vec<_>>(), [""; 0]);
    });
}

#[cfg(not(target_vendor = "apple"))]
#[test]
#[allow(unsafe_code)]
fn a_breach_of_vulkans_rules_is_reported() {
    let Some(adapter) = adapter().filter(|adapter| adapter.is_software) else { return };
    let device = Options::new().validation(true).open(&adapter).unwrap();
    if describe(&device).validation.is_none() {
        return skip("the validation layers", "apt-get install vulkan-validationlayers");
    }
    // SAFETY: a buffer of no size and no usage breaks the rules, but a software driver only notes the
    // two numbers, and the buffer is never used.
    with_wgpu(&device, |device| unsafe {
        let native = device.as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        if let Ok(buffer) = native.raw_device().create_buffer(&Default::default(), None) {
            native.raw_device().destroy_buffer(buffer, None);
        }
    });
    let messages = describe(&device).validation.unwrap();
    assert!(messages.iter().any(|it| it.text.contains("VkBufferCreateInfo-size") && !it.is_ours));
}

#[test]
fn the_host_copies_each_byte_twice_when_staging_and_never_when_importing() {
    const LEN: usize = 2_500_000;
    let Some(adapter) = adapter() else { return };
    on_processes(3, |group| {
        let device = Options::new().route(ROUTES[group.rank() % 2]).open(&adapter).unwrap();
        let sum = sum_packed(&group, &device, LEN).unwrap();
        assert!(sum.into_data().try_into_vec::<f32>().unwrap() == vec![6.0; LEN]);

        let description = describe(&device);
        let is_staged = group.rank() != 1 || description.why_staged.is_some();
        assert!(!adapter.name.starts_with("llvmpipe") || is_staged == (group.rank() != 1));
        let expected = if is_staged { (Route::Staged, 2 * 4 * LEN) } else { (Route::Imported, 0) };
        assert_eq!((description.route.unwrap(), description.host_bytes_copied as usize), expected);
    });
}

#[test]
fn threads_share_a_device_and_results_keep_their_autodiff() {
    let Some(adapter) = adapter() else { return };
    let devices = on_threads(3, |group| {
        let device = Options::new().open(&adapter).unwrap().autodiff().gradient_checkpointing();
        for _ in 0..20 {
            let sum = sum_packed(&group, &device, 3).unwrap();
            assert!(
                sum.device().gradient_checkpointing_strategy()
                    == device.gradient_checkpointing_strategy()
            );
            assert_eq!(sum.into_data(), [6.0_f32; 3].into());
        }
        device
    });
    assert!(devices.iter().all(|device| *device == devices[0]));
}

#[test]
fn a_software_adapter_is_not_picked_unasked() {
    let Some(adapter) = adapter() else { return };
    on_threads(1, |group| {
        let picked = describe(&pick(&group).unwrap());
        assert_eq!(picked.kind == Some(Kind::Cpu), adapter.is_software, "{picked}");
    });
}

#[test]
fn with_no_vulkan_another_api_serves_and_says_that_it_stages() {
    let variables = [("WGPU_BACKEND", "gl,metal,dx12"), ("BURNRING_DEVICE", "wgpu, cpu,WGPU")];
    if let Some(errors) = again_with(&variables) {
        match errors.contains("SKIPPED") {
            true => skip("wgpu with no Vulkan", "apt-get install libegl1 libgl1-mesa-dri"),
            false => assert!(errors.contains("takes the staged route, since wgpu"), "{errors}"),
        }
        return;
    }
    let Some(adapter) = adapter() else { return };
    let error = Options::new().route(Route::Imported).open(&adapter).unwrap_err();
    assert!(error.to_string().contains("not Vulkan"), "{error}");
    on_threads(3, |group| {
        let device = pick(&group).unwrap();
        assert_eq!(describe(&device).route, (group.rank() != 1).then_some(Route::Staged));
        assert_usable(&group, &device);
    });
}

#[test]
fn with_no_adapter_the_cpu_is_picked_and_wgpu_by_name_is_an_error() {
    if again_with(&[("WGPU_BACKEND", "noop"), ("CUDA_VISIBLE_DEVICES", "")]).is_none() {
        on_threads(1, |group| {
            let error = Options::new().kinds([Kind::Wgpu]).pick(&group).unwrap_err();
            assert!(error.to_string().contains("mesa-vulkan-drivers"), "{error}");
            let is_gpu = |device| describe(device).kind == Some(Kind::Wgpu);
            assert!(!is_gpu(&pick(&group).unwrap()));
        });
    }
}
