//! `cargo xtask test-gpu`: builds the GPU checks, and runs them here or packs them for elsewhere.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::cargo;
use crate::features::Selection;

const FOLDER: &str = "burnring-test-gpu";

const INSTRUCTIONS: &str = "\
burnring's GPU checks and benchmarks

    ./gpu-check    lists the adapters, then checks and times each (see --help)

It needs the GPU's driver, and a C library no older than that of the machine that built it. For CUDA,
Burn also needs the toolkit's NVRTC and headers: set CUDA_PATH if they are not in /usr/local/cuda.
It uses Vulkan's validation layers, NCCL, PyTorch and transformers (see --python) where those are
installed, and no network but loopback.
";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run nothing, and pack an optimised program for a machine with no Rust and no network
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    #[arg(default_missing_value = "burnring-test-gpu.tar.xz")]
    #[arg(conflicts_with_all = ["adapter", "only", "flags"])]
    archive: Option<PathBuf>,

    /// Optimise the program, so that its times count
    #[arg(long)]
    release: bool,

    /// Turn Burn's fusion on in an unoptimised program, which builds Burn again
    #[arg(long)]
    fusion: bool,

    /// Turn it off in an optimised one
    #[arg(long, conflicts_with = "fusion")]
    no_fusion: bool,

    /// Add Burn's CUDA backend, which downloads LLVM while it builds
    #[arg(long)]
    cuda: bool,

    /// More features for cargo, such as burn/autotune
    #[arg(long, value_name = "LIST")]
    features: Option<String>,

    /// Check only this adapter of the list, from 0
    #[arg(long, value_name = "N")]
    adapter: Option<usize>,

    /// Run only these checks: runner, moves, staged, imported, training, strategies, finetune, nccl,
    /// routes, collectives, step, finetune-speed
    #[arg(long, value_name = "CHECKS")]
    only: Option<OsString>,

    /// More flags for the program, which `-- --help` lists
    #[arg(last = true)]
    flags: Vec<OsString>,
}

impl Options {
    /// The arguments of `cargo build`. With none of the options, it is the program that the tests build.
    fn build(&self) -> Result<Vec<String>> {
        let mut arguments = if self.release || self.archive.is_some() {
            cargo::for_gpus(!self.no_fusion)
        } else {
            let fusion = self.fusion.then_some("--features=burn/fusion");
            Selection::find()?.arguments.into_iter().chain(fusion.map(str::to_owned)).collect()
        };
        arguments.extend(self.cuda.then(|| "--features=burnring/cuda".to_owned()));
        arguments.extend(self.features.iter().map(|list| format!("--features={list}")));
        Ok(arguments)
    }
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let archive = options.archive.as_deref().map(std::path::absolute).transpose()?;
    if let Some(archive) = &archive {
        let can_be_made = archive.parent().is_some_and(Path::is_dir) && !archive.is_dir();
        ensure!(can_be_made, "cannot write {archive:?}: name a file in a folder that exists");
    }
    let [program] = cargo::build_with(options.build()?, ["gpu-check"])?;
    if let Some(archive) = archive {
        pack(&program, &archive)?;
        let mebibytes = fs::metadata(&archive)?.len() as f64 / f64::from(1 << 20);
        println!("Wrote {} ({mebibytes:.0} MiB).", archive.display());
        println!("Unpack it with `tar xf`, and run {FOLDER}/gpu-check.");
        return Ok(ExitCode::SUCCESS);
    }
    let mut command = Command::new(program);
    command.args(options.adapter.map(|number| format!("--adapter={number}")));
    command.args(options.only.iter().flat_map(|checks| ["--only".as_ref(), checks.as_os_str()]));
    command.args(&options.flags).status().map(cargo::exit_code).context("cannot start gpu-check")
}

fn pack(program: &Path, archive: &Path) -> Result<()> {
    let staging = tempfile::tempdir().context("cannot make a temporary folder")?;
    let folder = staging.path().join(FOLDER);
    fs::create_dir(&folder)?;
    fs::write(folder.join("README.txt"), INSTRUCTIONS)?;
    let copy = folder.join(program.file_name().unwrap_or_default());
    fs::copy(program, &copy)?;
    // Asking cargo to strip it would build everything again. Windows keeps symbols apart.
    if cfg!(unix) {
        cargo::run(Command::new("strip").arg(&copy))?;
    }
    cargo::run(Command::new("tar").arg("-cJf").arg(archive).arg(FOLDER).current_dir(&staging))
}
