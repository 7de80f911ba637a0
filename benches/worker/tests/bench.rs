//! Tiny runs of `cargo xtask bench`. Its harness checks every result, so success means right results.
#![cfg(target_os = "linux")]

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use burnring_testkit::{skip, skip_unavailable};
use clap::Parser;
use serde_json::Value;

const WORKER: &str = env!("CARGO_BIN_EXE_bench-worker");
const ONLY_BURNRING: &str = "--contenders burnring -n 3 -l shm -c all-gather -s 12K";

/// It outlives the test, so that the peers are compiled once.
fn folder(test: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench").join(test);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// The texts of the table, the JSON and the plot, or the error.
fn bench(test: &str, worker: &Path, flags: &str) -> Result<(String, Value, String), String> {
    let folder = folder(test);
    let words = ["bench", "--rounds", "1", "--output", folder.to_str().unwrap()];
    let options = xtask::bench::Options::parse_from(words.into_iter().chain(flags.split(' ')));
    xtask::bench::run(&options, worker).map_err(|error| format!("{error:#}"))?;
    let [table, json, plot] = ["bench.txt", "bench.json", "bench.svg"].map(|name| {
        let text = std::fs::read_to_string(folder.join(name)).unwrap();
        std::fs::remove_file(folder.join(name)).unwrap();
        text
    });
    Ok((table, serde_json::from_str(&json).unwrap(), plot))
}

/// Whether everything ran. What did not is reported as skipped.
fn is_whole(report: &Value) -> bool {
    let left_out = report["left_out"].as_array().unwrap();
    for line in left_out.iter().map(|line| line.as_str().unwrap()) {
        match line.split_once(", which is not installed: ") {
            Some((peer, remedy)) => skip(&format!("the benchmark of {peer}"), remedy),
            None => skip_unavailable("part of the benchmark", line),
        }
    }
    left_out.is_empty()
}

/// Who has a time in each case.
fn entrants(report: &Value) -> Vec<String> {
    let names = |measurement: &Value| {
        let outcomes = measurement["outcomes"].as_object().unwrap();
        assert!(outcomes.values().all(|outcome| outcome["time_us"].is_f64()), "{measurement}");
        let mut names: Vec<&str> = outcomes.keys().map(String::as_str).collect();
        names.sort_unstable();
        names.join(" ")
    };
    report["measurements"].as_array().unwrap().iter().map(names).collect()
}

#[test]
fn every_library_gets_every_collective_right() {
    let flags = "-n 3 -l shm,tcp -s 20K --timeout 600";
    let (table, report, plot) = bench("libraries", WORKER.as_ref(), flags).unwrap();
    let entrants = entrants(&report);
    assert_eq!(entrants.len(), 2 * 9);
    assert!(table.contains("reduce-scatter, 3 ranks, loopback TCP"), "{table}");
    assert!(report["waits"][1]["shares_of_a_core"]["burnring"].is_f64());
    if is_whole(&report) {
        assert_eq!(
            entrants[..8],
            ["burnring mpich open-mpi open-mpi5 shared-buffer untuned-mpi"; 8]
        );
        assert_eq!(
            entrants[9..],
            ["burnring gloo mpich open-mpi open-mpi5 pytorch untuned-mpi"; 9]
        );
        assert!(plot.contains("3 ranks, shared memory") && plot.contains("20 KiB"), "{plot}");
    }
}

#[test]
fn the_bare_loops_run_on_every_link_and_a_missing_peer_is_named() {
    let flags = "-n 2 -c all-reduce -s 8,300K --timeout 600 --python /no/such/python --contenders \
                 burnring,untuned-mpi,pytorch,bare-staged,bare-shared,bare-tcp";
    let (table, mut report, _) = bench("bare", WORKER.as_ref(), flags).unwrap();
    assert!(table.contains("Left out: PyTorch, which is not installed: pip install"), "{table}");
    let left_out = report["left_out"].as_array_mut().unwrap();
    left_out.retain(|line| !line.as_str().unwrap().starts_with("PyTorch"));
    if is_whole(&report) {
        let entrants = entrants(&report);
        assert_eq!(entrants[..2], ["bare-shared bare-staged burnring untuned-mpi"; 2]);
        assert_eq!(entrants[2..], ["bare-tcp burnring untuned-mpi"; 4]);
        assert_eq!(report["targets"][0]["name"], "all-reduce, 2 ranks, shared memory");
        assert_eq!(report["targets"][0]["is_met"], Value::Null);
    }
}

#[test]
fn the_bare_loops_get_every_collective_right() {
    let flags = "-n 2 -l shm,tcp -s 300K --timeout 600 --contenders bare-staged,bare-tcp";
    let (_, report, _) = bench("bare-collectives", WORKER.as_ref(), flags).unwrap();
    assert_eq!(entrants(&report), [["bare-staged"; 9], ["bare-tcp"; 9]].concat());
}

#[test]
fn a_wrong_result_fails_the_run() {
    // It gathers this rank's block, and no other.
    const SOURCE: &str = r#"
        #include <string.h>
        #include "harness.h"
        int main(void) {
          harness_join("faulty", NULL);
          for (struct bench_case c; harness_next_case(&c);)
            while (harness_next_batch(&c)) memcpy(c.output + c.rank * c.block, c.input, 4 * c.block);
        }"#;
    let [source, worker] = ["faulty.c", "faulty"].map(|name| folder("wrong").join(name));
    std::fs::write(&source, SOURCE).unwrap();
    let mut compiler = Command::new("cc");
    compiler.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../contenders")).arg(source);
    compiler.args(["harness.c", "values.c", "-I.", "-lm", "-o"]).arg(&worker);
    assert!(compiler.status().unwrap().success());

    let error = bench("wrong", &worker, ONLY_BURNRING).unwrap_err();
    assert!(error.starts_with("burnring failed in all-gather of 12 KiB on 3 ranks"), "{error}");
    assert!(error.contains("rank 0: wrong result: element 1024 is 0, and should be"), "{error}");
}

#[test]
fn a_hung_worker_fails_the_run() {
    let worker = folder("hung").join("hung");
    std::fs::write(&worker, "#!/bin/sh\nexec sleep 600\n").unwrap();
    std::fs::set_permissions(&worker, PermissionsExt::from_mode(0o755)).unwrap();
    let error = bench("hung", &worker, &format!("{ONLY_BURNRING} --timeout 1")).unwrap_err();
    assert_eq!(error, "burnring failed to start: it hangs, or needs a --timeout above 1 s");
}
