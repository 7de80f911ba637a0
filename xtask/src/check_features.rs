//! `cargo xtask check-features`: each feature of the packaged facade compiles on its own.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::cargo::{cargo, run};
use crate::features::LINKED;
use crate::packages::Packages;
use crate::workspace::Workspace;

const NONE: &str = "none";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Features of `burnring`, or `none`. Join some with commas to check them together [default:
    /// each in turn]
    features: Vec<String>,
}

pub(crate) fn check(Options { features: mut sets }: Options) -> Result<ExitCode> {
    let workspace = Workspace::read()?;
    let features = workspace.facade()?.features.keys().map(String::as_str);
    let known: Vec<&str> = std::iter::once(NONE).chain(features).collect();
    for feature in sets.iter().flat_map(|set| set.split(',')) {
        ensure!(known.contains(&feature), "`{feature}` is not one of {}", known.join(", "));
    }
    if sets.is_empty() {
        sets.extend(known.into_iter().map(str::to_owned));
        for linked in LINKED.iter().filter(|linked| !(linked.is_installed)()) {
            println!("{}", linked.skipped());
            sets.retain(|set| set != linked.feature);
        }
    }

    let packages = Packages::unpack(&workspace)?;
    let mut failed = Vec::new();
    for set in &sets {
        println!("Checking burnring with {set}");
        let mut command = cargo("clippy -p burnring --no-default-features --target-dir");
        command.arg(&workspace.target_directory).current_dir(&packages.root);
        let features = set.split(',').filter(|&feature| feature != NONE);
        command.args(features.map(|feature| format!("--features={feature}")));
        if set.split(',').any(|feature| feature == "cuda") {
            // Keeps Burn's CUDA backend from downloading LLVM.
            command.env("DOCS_RS", "1");
        }
        if run(command.args(["--", "-D", "warnings"])).is_err() {
            failed.push(set);
        }
    }
    ensure!(failed.is_empty(), "burnring has errors or warnings with {failed:?}");
    println!("The packages compile with each of: {}.", sets.join(" "));
    Ok(ExitCode::SUCCESS)
}
