//! Runs the demo on real processes, with a model small enough for an unoptimised build.

mod job;
mod modes;

use std::fs;
use std::process::Command;

use burnring::DistributedBackend;
use burnring::testkit::{find_or_skip, skip};

use job::{Job, PROGRAM, Summary, TINY, run};

const SHORT: [&str; 5] = ["--steps", "8", "--batch", "4", "--json"];

impl Summary {
    #[track_caller]
    fn assert_follows(&self, other: &Self, tolerance: f64) {
        let (own, theirs) = (&self.losses, &other.losses);
        let is_close = |(own, theirs): (&f64, &f64)| (own / theirs - 1.0).abs() < tolerance;
        assert!(own.len() == 8 && own.iter().zip(theirs).all(is_close), "{own:?} and {theirs:?}");
        assert_eq!(self.weight_digests, [self.weight_digests[0].as_str(); 3]);
    }
}

#[test]
fn the_loss_curve_is_the_same_on_one_and_three_ranks() {
    let folder = tempfile::tempdir().unwrap();
    // Five windows, so that the steps cross epochs.
    fs::write(folder.path().join("text"), "all ranks learn the same thing. ".repeat(11)).unwrap();

    for batch in ["2", "4"] {
        let flags = ["--data", "text", "--steps", "6", "--batch", batch, "--json"];
        let [one, three] = [1, 3].map(|ranks| run(&vec![folder.path(); ranks], &flags).summary());

        assert_eq!((one.losses.len(), three.losses.len()), (6, 6));
        assert!(one.losses[5] < one.losses[0], "{:?}", one.losses);
        for (one, three) in one.losses.iter().zip(&three.losses) {
            assert!((one - three).abs() < 1e-4, "{one} and {three} with a batch of {batch}");
        }
        assert_eq!(three.weight_digests, [three.weight_digests[0].as_str(); 3]);
        assert!(three.tokens_per_second > 0.0);
    }
}

#[test]
fn unequal_shares_and_bf16_gradients_follow_the_plain_run() {
    let folder = tempfile::tempdir().unwrap();
    let train = |more: &[&str]| run(&[folder.path(); 3], &[&SHORT, more].concat()).summary();

    let plain = train(&[]);
    train(&["--shares", "3, 0,1"]).assert_follows(&plain, 1e-5);
    let rounded = train(&["--bf16-gradients"]);
    rounded.assert_follows(&plain, 0.001);
    assert_ne!(rounded.weight_digests, plain.weight_digests);
}

fn skips_without_adapter() -> bool {
    let has_none = burnring::device::adapters().is_empty();
    if has_none {
        skip("the demo on wgpu", "apt-get install mesa-vulkan-drivers; test with --workspace");
    }
    has_none
}

#[test]
fn a_gpu_beside_cpus_follows_the_cpus_alone() {
    if skips_without_adapter() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let train = |more: &[&str]| run(&[folder.path(); 3], &[&SHORT, more].concat());

    // Rank 0 gives the first weights, so the GPU has to start from the same ones.
    let mixed = train(&["--device", "wgpu,cpu,cpu", "--shares", "2,1,1"]);
    mixed.summary().assert_follows(&train(&[]).summary(), 0.001);
    assert!(mixed.stdout.contains("; the CPU; the CPU (updates are shared)"), "{mixed:?}");
}

#[test]
fn gpus_follow_the_cpus_and_wait_for_their_devices_twice_in_a_step() {
    if skips_without_adapter() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let train = |more: &[&str]| run(&[folder.path(); 3], &[&SHORT, more].concat());

    let (gpus, cpus) = (train(&["--device", "wgpu"]), train(&[]).summary());

    gpus.summary().assert_follows(&cpus, 0.001);
    assert!(gpus.stderr.contains("tensors: from the GPUs through the host"), "{gpus:?}");
    let (_, rest) = gpus.stderr.split_once("parameters: ").unwrap();
    let parameters: u64 = rest.split(',').next().unwrap().parse().unwrap();
    let (per_step, on_cpus) = (gpus.summary().per_step, cpus.per_step);
    // Each gradient goes down and comes up once. The loss, the accuracy, the norm and the sum that
    // shows a NaN only go down.
    assert_eq!(per_step.host_bytes, 2 * 4 * parameters + 4 * 4);
    assert!((1..=2).contains(&per_step.blocking_reads), "{per_step:?}");
    assert_eq!(
        (on_cpus.host_bytes, on_cpus.blocking_reads, on_cpus.rounds),
        (0, 0, per_step.rounds)
    );
}

#[test]
fn gloo_follows_the_native_backend() {
    if let Err(error) = DistributedBackend::Gloo.version() {
        return skip("the demo on Gloo", &error.to_string());
    }
    let folder = tempfile::tempdir().unwrap();
    let gloo = Job::start(&[folder.path(); 3], &SHORT, &[("BURNRING_BACKEND", "gloo")]).finish();

    gloo.summary().assert_follows(&run(&[folder.path(); 3], &SHORT).summary(), 1e-5);
    assert!(gloo.stdout.contains("backend         gloo"), "{gloo:?}");
}

#[test]
fn mpi_follows_the_native_backend() {
    if let Err(error) = DistributedBackend::MPI.version() {
        return skip("the demo on MPI", &error.to_string());
    }
    let Some(mpirun) = find_or_skip("mpirun.openmpi", "apt-get install openmpi-bin") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(mpirun);
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", "3", PROGRAM]);
    command.args(TINY).args(SHORT).env("BURNRING_BACKEND", "mpi").env("TMPDIR", folder.path());
    let mpi = Job::of([command]).finish();

    mpi.summary().assert_follows(&run(&[folder.path(); 3], &SHORT).summary(), 1e-5);
    assert!(mpi.stdout.contains("backend         mpi"), "{mpi:?}");
}

#[test]
fn the_default_text_needs_no_file_and_the_seed_decides_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let [first, again, other] = ["1", "1", "2"].map(|seed| {
        let flags = ["--steps", "1", "--batch", "2", "--json", "--seed", seed];
        run(&[folder.path(); 2], &flags).summary().weight_digests
    });

    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn bad_input_gets_one_line_in_total() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty"), "").unwrap();
    fs::write(folder.path().join("short"), [b'a'; 64]).unwrap();

    for (flags, expected) in [
        (["--data", "missing"], "cannot read the data file \"missing\""),
        (["--data", "."], "cannot read the data file \".\""),
        (["--data", "empty"], "\"empty\" is empty"),
        (["--data", "short"], "too short: it has 64 of 65 bytes"),
        (["--batch", "0"], "'--batch <N>': give a whole number from 1 to 1024"),
        (["--steps", "-1"], "'--steps <N>'"),
        (["--width", "10"], "--width must be a multiple of 4"),
        (["--device", "tpu"], "'--device <KINDS>'"),
        (["--device", "cpu,cpu"], "--device has 2 entries for a group of 3"),
        (["--shares", "1,,2"], "'--shares <PARTS>': give a whole number from 0 to 1024"),
        (["--shares", "0,0,0"], "--shares are all 0"),
        (["--save", "missing/weights"], "its folder does not exist"),
    ] {
        run(&[folder.path(); 3], &flags).assert_refused(expected);
    }
}

#[test]
fn a_file_that_is_missing_or_longer_on_one_rank_is_named_once() {
    let [usual, odd] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let folders = [usual.path(), usual.path(), odd.path()];
    fs::write(usual.path().join("text"), [b'a'; 65]).unwrap();

    run(&folders, &["--data", "text"]).assert_refused("on rank 2, cannot read the data file");
    fs::write(odd.path().join("text"), [b'a'; 129]).unwrap();
    run(&folders, &["--data", "text"]).assert_refused("length is 1 on rank 0 but 2 on rank 2");
}

#[cfg(unix)]
#[test]
fn the_report_survives_rank_0_and_a_signal_stops_the_rest() {
    use rustix::process::{Pid, Signal, kill_process};

    let folder = tempfile::tempdir().unwrap();
    let flags = ["--steps", "1000000", "--batch", "3", "--json", "--save", "weights.bpk"];
    let mut job = Job::start(&[folder.path(); 3], &flags, &[("BURNRING_MIN_RANKS", "2")]);
    job.await_line("step 1/");
    job.ranks[0].kill().unwrap();
    job.await_line("ranks: 2");
    kill_process(Pid::from_child(&job.ranks[2]), Signal::USR1).unwrap();
    let outcome = job.finish();

    assert_eq!(outcome.codes, [None, Some(75), Some(75)], "{outcome:?}");
    let summary: Summary = serde_json::from_str(outcome.stdout.lines().last().unwrap()).unwrap();
    let stop = format!("stopped for a signal after step {} of", summary.losses.len());
    assert!(outcome.stderr.contains(&stop), "{outcome:?}");
    assert_eq!(summary.weight_digests, [summary.weight_digests[0].as_str(); 2]);
    assert!(folder.path().join("weights.bpk").exists());
}
