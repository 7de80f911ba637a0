//! `cargo xtask test-gpu`: builds the GPU checks, and runs them here or packs them for elsewhere.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::cargo;

const FOLDER: &str = "burnring-test-gpu";

const INSTRUCTIONS: &str = "\
burnring's GPU checks and benchmark

    ./gpu-check          lists the adapters, then checks and times each (see --help)
    ./gpu-all-reduce     the benchmark alone (see --help)

They need the GPU's driver, and a C library no older than that of the machine that built them. They
use Vulkan's validation layers and NCCL where those are installed, and no network but loopback.
";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run nothing, and pack optimised programs for a machine with no Rust and no network
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    #[arg(default_missing_value = "burnring-test-gpu.tar.gz", conflicts_with_all = ["adapter", "only"])]
    archive: Option<PathBuf>,

    /// Turn Burn's fusion on, which builds Burn again
    #[arg(long)]
    fusion: bool,

    /// Add Burn's CUDA backend, which downloads LLVM while it builds
    #[arg(long)]
    cuda: bool,

    /// Optimise the programs, so that the benchmark's figures count
    #[arg(long)]
    release: bool,

    /// Check only this adapter of the list, from 0
    #[arg(long, value_name = "N")]
    adapter: Option<usize>,

    /// Run only these checks: runner, moves, staged, imported, training, benchmark, nccl
    #[arg(long, value_name = "CHECKS")]
    only: Option<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let archive = options.archive.as_deref().map(std::path::absolute).transpose()?;
    if let Some(archive) = &archive {
        let can_be_made = archive.parent().is_some_and(Path::is_dir) && !archive.is_dir();
        ensure!(can_be_made, "cannot write {archive:?}: name a file in a folder that exists");
    }
    let arguments = [
        ("--workspace", true),
        ("--release", options.release || archive.is_some()),
        ("--features=burn/fusion", options.fusion),
        ("--features=burnring/cuda", options.cuda),
    ];
    let arguments = arguments.into_iter().filter(|(_, is_on)| *is_on).map(|(word, _)| word.into());
    let programs = cargo::build_with(arguments, ["gpu-check", "gpu-all-reduce"])?;
    if let Some(archive) = archive {
        pack(&programs, &archive)?;
        let mebibytes = fs::metadata(&archive)?.len() as f64 / f64::from(1 << 20);
        println!("Wrote {} ({mebibytes:.0} MiB).", archive.display());
        println!("Unpack it with `tar xf`, and run {FOLDER}/gpu-check.");
        return Ok(ExitCode::SUCCESS);
    }
    let mut command = Command::new(&programs[0]);
    command.args(options.adapter.map(|number| format!("--adapter={number}")));
    command.args(options.only.iter().flat_map(|checks| ["--only".as_ref(), checks.as_os_str()]));
    command.status().map(cargo::exit_code).context("cannot start gpu-check")
}

fn pack(programs: &[PathBuf], archive: &Path) -> Result<()> {
    let staging = tempfile::tempdir().context("cannot make a temporary folder")?;
    let folder = staging.path().join(FOLDER);
    fs::create_dir(&folder)?;
    fs::write(folder.join("README.txt"), INSTRUCTIONS)?;
    for program in programs {
        let copy = folder.join(program.file_name().unwrap_or_default());
        fs::copy(program, &copy)?;
        // Asking cargo to strip them would build everything again. Windows keeps symbols apart.
        if cfg!(unix) {
            cargo::run(Command::new("strip").arg(&copy))?;
        }
    }
    cargo::run(Command::new("tar").arg("-czf").arg(archive).arg(FOLDER).current_dir(&staging))
}
