//! `cargo xtask demo`: builds the example GPT with the features that a run needs, and launches it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use xtask::Hosts;

use crate::features::LINKED;
use crate::flags::{asks_for_help, take, take_count};
use crate::launchers::{burnring_run, mpirun};
use crate::{cargo, hosts};

const USAGE: &str = "\
Usage: cargo xtask demo [--ranks N] [--hosts N] [OPTIONS] [the example's options]

      --ranks <N>         Processes to train on [default: 2, or the length of a list of devices or shares]
      --hosts <N>         Divide them among network namespaces, so that they use TCP (needs root)
      --backend <NAME>    auto, native, mpi, gloo or nccl [default: BURNRING_BACKEND, or auto]
      --min-ranks <M>     Go on after a rank fails, while this many remain
      --max-restarts <K>  Replace failed ranks, this many times on each host
      --no-fusion         Leave Burn's fusion out of a build for GPUs
      --features <LIST>   More features for cargo, such as burn/autotune
";

const BACKENDS: [&str; 5] = ["auto", "native", "mpi", "gloo", "nccl"];

/// The other backends are features of the same name.
const BUILT_IN: [&str; 2] = ["auto", "native"];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Options {
    /// The flags that `--help` lists, anywhere among the example's own
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub(crate) fn run(Options { flags }: Options) -> Result<ExitCode> {
    let plan = Plan::of(flags, std::env::var("BURNRING_BACKEND").ok())?;
    if let Some(linked) = LINKED.iter().find(|linked| linked.feature == plan.backend) {
        let Plan { backend, .. } = &plan;
        ensure!((linked.is_installed)(), "--backend {backend} needs: {}", linked.how_to_install);
    }
    let minutes = if plan.may_use_gpu() { "tens of minutes" } else { "about 6 minutes" };
    eprintln!(
        "Building Burn, the launcher and the example. The first time, that takes {minutes} on 2 cores."
    );
    let [burnring, example] = cargo::build_with(plan.build(), ["burnring", "burnring-gpt"])?;
    if asks_for_help(&plan.flags) {
        println!("{USAGE}");
        return Ok(cargo::exit_code(Command::new(example).arg("--help").status()?));
    }

    let Plan { ranks, hosts, backend, launcher_flags, mut flags, .. } = plan;
    flags.insert(0, example.into());
    let settings = [("BURNRING_BACKEND", backend.as_str())];
    if hosts > 1 {
        let (each, hosts) = (ranks / hosts, Hosts::new(hosts)?);
        return hosts::launch(&burnring, &hosts, each, &launcher_flags, &flags, &settings);
    }
    let mut launcher = match backend.as_str() {
        "mpi" => mpirun(ranks)?,
        _ => burnring_run(&burnring, ranks, &launcher_flags),
    };
    launcher.args(flags).envs(settings);
    // Becoming the launcher lets a signal that is meant for the demo reach it.
    #[cfg(unix)]
    let status = Err(std::os::unix::process::CommandExt::exec(&mut launcher));
    #[cfg(not(unix))]
    let status = launcher.status();
    let name = PathBuf::from(launcher.get_program());
    status.map(cargo::exit_code).with_context(|| format!("cannot start {}", name.display()))
}

struct Plan {
    ranks: usize,
    hosts: usize,
    backend: String,
    devices: Vec<String>,
    has_fusion: bool,
    features: Option<String>,
    launcher_flags: Vec<String>,
    /// What is left for the example.
    flags: Vec<OsString>,
}

impl Plan {
    fn of(mut flags: Vec<OsString>, usual_backend: Option<String>) -> Result<Self> {
        let [devices, shares] = ["--device", "--shares"].map(|flag| {
            let list = take(&mut flags.clone(), flag).unwrap_or_default().to_lowercase();
            Vec::from_iter(list.split(',').map(|entry| entry.trim().to_owned()))
        });
        let listed = devices.len().max(shares.len()).max(2);
        let ranks = take_count(&mut flags, "--ranks", 1)?.unwrap_or(listed);
        let hosts = take_count(&mut flags, "--hosts", 1)?.unwrap_or(1);
        ensure!(ranks % hosts == 0, "--ranks {ranks} is not a multiple of --hosts");

        let usual_backend = usual_backend.filter(|name| !name.trim().is_empty());
        let backend = take(&mut flags, "--backend").or(usual_backend);
        let backend = backend.map_or(BACKENDS[0].to_owned(), |name| name.trim().to_lowercase());
        let choices = BACKENDS.join(", ");
        ensure!(BACKENDS.contains(&&*backend), "the backend is {backend:?}, not one of {choices}");

        let mut launcher_flags = Vec::new();
        for (flag, least) in [("--min-ranks", 1), ("--max-restarts", 0)] {
            let count = take_count(&mut flags, flag, least)?;
            launcher_flags.extend(count.map(|count| format!("{flag}={count}")));
        }
        if backend == "mpi" && (hosts > 1 || !launcher_flags.is_empty()) {
            bail!(
                "mpirun starts --backend mpi, so leave out --hosts, --min-ranks and --max-restarts"
            );
        }
        launcher_flags.push("--no-summary".to_owned());
        let has_fusion = flags.extract_if(.., |flag| flag == "--no-fusion").count() == 0;
        let features = take(&mut flags, "--features");
        Ok(Self { ranks, hosts, backend, devices, has_fusion, features, launcher_flags, flags })
    }

    fn uses(&self, kind: &str) -> bool {
        self.devices.iter().any(|device| device == kind)
    }

    fn may_use_gpu(&self) -> bool {
        ["wgpu", "cuda", "auto"].into_iter().any(|kind| self.uses(kind))
    }

    /// The arguments of `cargo build`. Burn's GPU backends take many times as long to build as the
    /// rest, so only a run that may use one has them, in the build that all such commands share.
    fn build(&self) -> Vec<String> {
        let for_cpus = ["--profile=demo", "--package=burnring-gpt", "--package=burnring-cli"];
        let mut arguments = match self.may_use_gpu() {
            true => cargo::for_gpus(self.has_fusion),
            false => for_cpus.map(str::to_owned).into(),
        };
        let backend = Some(&*self.backend).filter(|name| !BUILT_IN.contains(name));
        let own = backend.into_iter().chain(self.uses("cuda").then_some("cuda"));
        arguments.extend(own.map(|feature| format!("--features=burnring/{feature}")));
        arguments.extend(self.features.iter().map(|list| format!("--features={list}")));
        arguments
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::tests::words;

    #[test]
    fn a_run_gets_the_features_that_it_needs_and_no_more() {
        let plan = |line| Plan::of(words(line), Some(String::new())).unwrap();
        let small = "--profile=demo --package=burnring-gpt --package=burnring-cli";
        for line in ["--device cpu,cpu", "--backend auto", "--backend native"] {
            assert_eq!(plan(line).build().join(" "), small);
        }
        assert_eq!(plan("--steps 1").backend, "auto");
        assert_eq!(
            plan("--backend MPI").build().join(" "),
            format!("{small} --features=burnring/mpi")
        );

        let mixed = plan("--backend nccl --device=cpu,CUDA,cpu");
        let large = cargo::for_gpus(false).join(" ");
        let features = "--features=burn/fusion --features=burnring/nccl --features=burnring/cuda";
        assert_eq!(mixed.build().join(" "), format!("{large} {features}"));
        assert_eq!((mixed.ranks, mixed.flags), (3, words("--device=cpu,CUDA,cpu")));

        let chosen = plan("--no-fusion --device wgpu --features a/b,c/d");
        assert_eq!(chosen.build().join(" "), format!("{large} --features=a/b,c/d"));
        assert_eq!(chosen.flags, words("--device wgpu"));
        for line in ["--backend ucx", "--backend", "--backend mpi --min-ranks 1"] {
            assert!(Plan::of(words(line), None).is_err(), "{line}");
        }
    }
}
