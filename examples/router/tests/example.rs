//! Runs the example as a user does.

use std::process::Command;

#[test]
fn it_trains_names_both_causes_and_exits_with_0() {
    let mut example = Command::new(env!("CARGO_BIN_EXE_burnring-router-example"));
    // Every wait of the router then ends, and fails the example.
    example.env("BURNRING_TIMEOUT", "120").env("BURNRING_TRACE_DIR", "off");
    let output = example.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{stdout}{stderr}");

    for (line, expected) in [
        ("The losses and the weights", "differ by at most"),
        ("  its result:", "in select, on rank 1"),
        ("  a sum with it in worker 2:", "in select, on rank 1"),
        ("  a tensor that it held:", "rank 2 died"),
        ("  a sum with it in worker 1:", "rank 2 died"),
        ("An independent tensor", "= 14."),
    ] {
        let found = stdout.lines().find(|found| found.starts_with(line));
        assert!(
            found.is_some_and(|found| found.contains(expected)),
            "{line} {expected}:\n{stdout}"
        );
    }
}
