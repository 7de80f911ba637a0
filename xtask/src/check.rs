//! `cargo xtask test` and `cargo xtask lint`.
//!
//! Every step that needs Burn asks for the same features, because each other set builds it again.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};

use crate::cargo::{cargo, read, run};
use crate::features::Selection;
use crate::outside::Outside;

const OUTSIDE: &[Outside] = &[
    Outside { folder: "examples/custom-backend", builds_here: cfg!(unix) },
    Outside { folder: "examples/candle", builds_here: true },
];

const TEST: &str = "test --no-fail-fast";

#[derive(clap::Args)]
pub(crate) struct TestOptions {
    /// Fail a test that needs something that could be installed
    #[arg(long)]
    no_skips: bool,

    /// Passed on to `cargo test`, such as part of a test's name. Only the workspace is then tested
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    cargo_arguments: Vec<OsString>,
}

pub(crate) fn test(options: &TestOptions) -> Result<ExitCode> {
    // Cargo hides what a passing test prints, so tests also write their skips to this file.
    let skip_log = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
    let Selection { arguments, missing } = Selection::find()?;
    if let Some(linked) = missing.first().filter(|_| options.no_skips) {
        bail!("skips are forbidden, and {} needs: {}", linked.feature, linked.how_to_install);
    }
    let run_tests = |command: &mut Command| {
        command.env("BURNRING_TEST_SKIP_LOG", skip_log.path());
        // With wgpu compiled in, Burn's default device is a GPU, whose driver may crash a process that
        // exits while it works. The tests of GPUs open theirs by name.
        command.env("BURN_DEVICE", "flex");
        if options.no_skips {
            command.env("BURNRING_TEST_NO_SKIPS", "1");
        }
        run(command)
    };
    let mut outcome = run_tests(cargo(TEST).args(arguments).args(&options.cargo_arguments));
    let mut log: String = missing.iter().map(|linked| linked.skipped() + "\n").collect();
    for outside in OUTSIDE.iter().filter(|_| options.cargo_arguments.is_empty()) {
        match outside.builds_here {
            true => outcome = outcome.and(run_tests(&mut outside.cargo(TEST)?)),
            false => log += &(outside.skipped() + "\n"),
        }
    }

    log += &std::fs::read_to_string(skip_log.path())?;
    let skips: BTreeSet<&str> = log.lines().collect();
    skips.iter().for_each(|skip| println!("{skip}"));
    outcome?;
    println!("The tests passed, with {} skipped.", skips.len());
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn lint() -> Result<ExitCode> {
    run(&mut cargo("fmt --all --check"))?;
    crate::python::lint()?;
    let Selection { arguments, missing } = Selection::find()?;
    missing.iter().for_each(|linked| println!("{}", linked.skipped()));
    run(cargo("clippy --locked --all-targets").args(&arguments).args(["--", "-D", "warnings"]))?;
    run(cargo("doc --no-deps").args(&arguments).env("RUSTDOCFLAGS", "-D warnings"))?;
    run(&mut cargo("clippy -p burnring --no-default-features -- -D warnings"))?;
    for package in ["burnring", "burnring-cli"] {
        let mut command = cargo("tree --no-default-features --edges no-dev --prefix none -p");
        let tree = read(command.arg(package))?;
        let extra = burn_beyond_std(&tree);
        ensure!(extra.is_empty(), "{package} with no features must not need {extra:?}");
    }
    type_check_cuda()?;
    OUTSIDE.iter().try_for_each(Outside::lint)?;
    Ok(ExitCode::SUCCESS)
}

/// Checks the demo with the feature `cuda`, and with Burn's `fusion`, which the other steps leave off.
///
/// `DOCS_RS` keeps Burn's CUDA backend from downloading LLVM. Only the crates that do so look at it, so
/// the other builds stay valid.
fn type_check_cuda() -> Result<()> {
    let mut command = cargo("clippy --locked -p burnring-gpt --features burnring/cuda,burn/fusion");
    run(command.args(["--", "-D", "warnings"]).env("DOCS_RS", "1"))
}

fn burn_beyond_std(tree: &str) -> BTreeSet<&str> {
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    names
        .filter(|&name| name == "burn" || (name.starts_with("burn-") && name != "burn-std"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_burn_std_is_allowed() {
        let tree = "burnring v0.1.0\nburn-std v0.22.1\nburn v0.22.1\nburn-tensor v0.22.1 (*)\n";
        assert_eq!(burn_beyond_std(tree), BTreeSet::from(["burn", "burn-tensor"]));
    }
}
