//! `--parallel`, `--precision`, `--checkpoint` and `--resume`.

use std::path::Path;

use crate::job::{Job, Outcome, run};

const MODES: [&str; 6] = ["ddp", "zero", "fsdp", "tensor", "pipeline", "ring"];

fn train(folder: &Path, ranks: usize, steps: usize, more: &[&str]) -> Outcome {
    let flags = ["--layers", "2", "--batch", "3", "--json", "--steps", &steps.to_string()];
    run(&vec![folder; ranks], &[&flags, more].concat())
}

/// A tiny model learns so slowly that only a bound near rounding would notice a wrong gradient.
#[track_caller]
fn assert_follows(outcome: &Outcome, expected: &[f64], label: &str) {
    let losses = outcome.summary().losses;
    let is_close = |(own, theirs): (&f64, &f64)| (own / theirs - 1.0).abs() < 2e-6;
    assert!(
        losses.len() == expected.len() && losses.iter().zip(expected).all(is_close),
        "{label}: {losses:?}, not {expected:?}"
    );
}

fn sample(outcome: &Outcome) -> &str {
    outcome.stdout.split_once("\ndevices ").unwrap().0
}

#[test]
fn every_mode_on_two_ranks_follows_one_process_and_writes_the_same_text() {
    let folder = tempfile::tempdir().unwrap();
    let alone = train(folder.path(), 1, 4, &[]);
    assert!(sample(&alone).len() >= 5, "{alone:?}");

    for mode in MODES {
        let outcome = train(folder.path(), 2, 4, &["--parallel", mode]);
        assert_follows(&outcome, &alone.summary().losses, mode);
        assert_eq!(sample(&outcome), sample(&alone), "{mode}");
        let digests = outcome.summary().weight_digests;
        assert_eq!(digests[0] != digests[1], ["fsdp", "tensor", "pipeline"].contains(&mode));
    }
}

#[test]
fn the_held_out_loss_is_that_of_one_process_and_replicas_that_train_apart_end_with_one_model() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("other"), "Text that the model has not seen. ".repeat(9))
        .unwrap();
    let summary = |ranks, more: &[&str]| {
        train(folder.path(), ranks, 3, &[&["--held-out", "other"], more].concat()).summary()
    };
    let expected = summary(1, &[]).held_out_loss.unwrap();
    for mode in ["fsdp", "pipeline", "ring"] {
        let loss = summary(3, &["--parallel", mode]).held_out_loss.unwrap();
        assert!((loss / expected - 1.0).abs() < 1e-5, "{mode}: {loss}, not {expected}");
    }

    let apart = summary(3, &["--sync-every", "2"]);
    assert!(apart.weight_digests.iter().all(|digest| *digest == apart.weight_digests[0]));
    assert!(apart.held_out_loss.is_some_and(|loss| loss.is_finite() && loss != expected));
    assert!((0.0..1.0).contains(&apart.waiting), "{}", apart.waiting);
}

#[test]
fn every_mode_takes_bf16_and_fsdp_then_gathers_half_the_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let in_f32 = train(folder.path(), 3, 3, &["--parallel", "fsdp"]).summary();

    for mode in MODES {
        let summary =
            train(folder.path(), 3, 3, &["--parallel", mode, "--precision", "bf16"]).summary();
        let gaps =
            summary.losses.iter().zip(&in_f32.losses).map(|(own, exact)| (own / exact - 1.0).abs());
        let gap = gaps.fold(0.0, f64::max);
        assert!((1e-6..1e-3).contains(&gap), "{mode}: {gap}");
        if mode == "fsdp" {
            assert!(summary.per_step.gathered_bytes > 0);
            assert_eq!(2 * summary.per_step.gathered_bytes, in_f32.per_step.gathered_bytes);
        }
    }
}

#[test]
fn a_run_that_each_mode_saves_on_two_ranks_resumes_in_the_next_on_three() {
    let folder = tempfile::tempdir().unwrap();
    let uninterrupted = train(folder.path(), 1, 5, &["--sample", "0"]).summary().losses;

    for (saver, resumer) in MODES.into_iter().zip(MODES.into_iter().cycle().skip(1)) {
        // The first run has nothing to resume, as the first of a requeued job.
        let flags = |mode| ["--parallel", mode, "--checkpoint", saver, "--resume", "--sample", "0"];
        let first = train(folder.path(), 2, 2, &flags(saver));
        assert!(first.stderr.contains("no checkpoint to resume"), "{first:?}");
        let second = train(folder.path(), 3, 5, &flags(resumer));
        assert!(second.stderr.contains("resuming after step 2\n"), "{second:?}");
        assert!(!second.stderr.contains("step 2/5"), "{second:?}");
        assert_follows(&second, &uninterrupted, &format!("{saver}, then {resumer}"));
    }
}

#[test]
fn a_pipeline_takes_a_batch_that_its_micro_batches_do_not_divide() {
    let folder = tempfile::tempdir().unwrap();
    for batch in ["10", "11"] {
        let flags = |mode| ["--batch", batch, "--sample", "0", "--parallel", mode];
        let alone = train(folder.path(), 1, 1, &flags("ddp")).summary().losses;
        assert_follows(&train(folder.path(), 2, 1, &flags("pipeline")), &alone, batch);
    }
}

#[cfg(unix)]
#[test]
fn a_pipeline_that_a_signal_stops_resumes_where_it_was() {
    use rustix::process::{Pid, Signal, kill_process};

    let folder = tempfile::tempdir().unwrap();
    let flags = ["--parallel", "pipeline", "--checkpoint", "saved", "--resume", "--batch", "2"];
    let endless = [&flags[..], &["--steps", "1000000"]].concat();
    let mut job = Job::start(&[folder.path(); 2], &endless, &[]);
    job.await_line("step 1/");
    kill_process(Pid::from_child(&job.ranks[1]), Signal::TERM).unwrap();
    let stopped = job.finish();
    assert_eq!(stopped.codes, [Some(75); 2], "{stopped:?}");

    let resumed = run(&[folder.path(); 2], &[&flags[..], &["--steps", "1", "--json"]].concat());
    let steps = resumed.summary().losses.len();
    assert!(stopped.stderr.contains(&format!("signal after step {steps} of")), "{stopped:?}");
}

#[test]
fn flags_that_do_not_combine_get_one_line_in_total() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, expected) in [
        ("--parallel moe", "`moe` is none of data, ddp, zero, fsdp, tensor, pipeline, ring"),
        ("--resume", "--resume needs --checkpoint DIR"),
        ("--parallel ring --shares 1,2", "with --parallel ring every rank works on all of it"),
        ("--parallel pipeline --bf16-gradients", "which --parallel pipeline does not do"),
        ("--parallel fsdp --save weights", "--parallel fsdp splits it: use --checkpoint DIR"),
    ] {
        run(&[folder.path(); 2], &Vec::from_iter(flags.split(' '))).assert_refused(expected);
    }
    run(&[folder.path(); 5], &["--parallel", "tensor"]).assert_refused("4 heads over 5 ranks");
    run(&[folder.path(); 2], &["--sync-every", "4", "--sync-bits", "5"]).assert_refused("5 bits");
}

#[test]
fn a_checkpoint_that_cannot_be_used_gets_one_line_in_total() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--checkpoint", "saved", "--resume"];
    train(folder.path(), 1, 1, &flags).summary();
    std::fs::write(folder.path().join("file"), "").unwrap();

    train(folder.path(), 2, 2, &flags[..2]).assert_refused("holds step 1: add --resume");
    train(folder.path(), 2, 2, &[&flags[..], &["--width", "12"]].concat())
        .assert_refused("bytes.weight");
    train(folder.path(), 2, 2, &["--checkpoint", "file", "--resume"]).assert_refused("file");
}
