//! Finds and builds what each contender runs.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Options;
use super::contender::Contender;
use super::machine::Machine;

// The folder is a link to benches/contenders, which puts the files in this crate's package.
macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("contenders/", $name)))),*]
    };
}

const SOURCES: [(&str, &str); 8] = sources![
    "bare.c",
    "gloo.cc",
    "harness.c",
    "harness.h",
    "open_mpi.c",
    "pytorch.py",
    "values.c",
    "values.h"
];

const HARNESS: &str = "libharness.so";

pub(super) struct Programs {
    /// Named after the sources and the processor, so that what it holds is up to date.
    folder: PathBuf,
    worker: PathBuf,
    python: PathBuf,
}

impl Programs {
    pub(super) fn new(
        cache: &Path,
        worker: &Path,
        options: &Options,
        machine: &Machine,
    ) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        (SOURCES, &machine.cpu).hash(&mut hasher);
        let folder = std::path::absolute(cache.join(format!("{:016x}", hasher.finish())))?;
        std::fs::create_dir_all(&folder)
            .and_then(|()| {
                SOURCES.iter().try_for_each(|it| std::fs::write(folder.join(it.0), it.1))
            })
            .with_context(|| format!("cannot write to {}", folder.display()))?;

        let of_ci = std::env::home_dir().map(|home| home.join(".cache/burnring/torch/bin/python"));
        let python = options.python.clone().or(of_ci.filter(|python| python.exists()));
        let python = python.unwrap_or_else(|| "python3".into());
        let programs = Self { folder, worker: worker.to_owned(), python };
        programs.compile(HARNESS, "cc", "-shared -fPIC harness.c values.c -lm")?;
        Ok(programs)
    }

    /// How to install the contender, if that is still to do.
    pub(super) fn missing(&self, contender: Contender) -> Option<&'static str> {
        let (program, arguments, remedy): (PathBuf, &[&str], _) = match contender {
            Contender::OpenMpi | Contender::UntunedMpi => (
                open_mpi("mpicc"),
                &["--showme:version"],
                "apt-get install libopenmpi-dev openmpi-bin",
            ),
            Contender::Gloo => (
                "c++".into(),
                &["-E", "-xc++", "-include", "gloo/config.h", "/dev/null"],
                "apt-get install g++ libgloo-dev",
            ),
            Contender::Pytorch => (
                self.python.clone(),
                &["-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"],
                "pip install torch, and name that Python with --python",
            ),
            _ => return None,
        };
        let mut probe = Command::new(program);
        probe.args(arguments).stdout(Stdio::null()).stderr(Stdio::null());
        (!probe.status().is_ok_and(|status| status.success())).then_some(remedy)
    }

    pub(super) fn build(&self, contender: Contender) -> Result<()> {
        let harness = "-L. -lharness -Wl,-rpath,$ORIGIN";
        match contender {
            Contender::Burnring | Contender::SharedBuffer | Contender::Pytorch => Ok(()),
            Contender::OpenMpi | Contender::UntunedMpi => {
                self.compile("open_mpi", open_mpi("mpicc"), &format!("open_mpi.c {harness}"))
            }
            Contender::Gloo => {
                let arguments = format!("-std=c++17 gloo.cc -lgloo -pthread {harness}");
                self.compile("gloo", "c++", &arguments)
            }
            Contender::BareStaged | Contender::BareShared | Contender::BareTcp => {
                self.compile("bare", "cc", &format!("bare.c {harness}"))
            }
        }
    }

    fn compile(&self, name: &str, compiler: impl AsRef<Path>, arguments: &str) -> Result<()> {
        let (program, unfinished) = (self.folder.join(name), self.folder.join("unfinished"));
        if program.exists() {
            return Ok(());
        }
        let compiler = compiler.as_ref();
        let mut command = Command::new(compiler);
        command.args(["-O3", "-march=native", "-Wall", "-o"]).arg(&unfinished);
        let status = command.args(arguments.split(' ')).current_dir(&self.folder).status();
        let status = status.with_context(|| format!("cannot run {}", compiler.display()))?;
        ensure!(status.success(), "{} cannot build {name} ({status})", compiler.display());
        Ok(std::fs::rename(unfinished, program)?)
    }

    pub(super) fn harness(&self) -> PathBuf {
        self.folder.join(HARNESS)
    }

    /// What each rank runs.
    pub(super) fn command_line(&self, contender: Contender) -> Vec<OsString> {
        let built = |name| self.folder.join(name).into_os_string();
        match contender {
            Contender::Burnring => vec![self.worker.clone().into()],
            Contender::SharedBuffer => vec![self.worker.clone().into(), "shared".into()],
            Contender::OpenMpi | Contender::UntunedMpi => vec![built("open_mpi")],
            Contender::Gloo => vec![built("gloo")],
            Contender::Pytorch => vec![self.python.clone().into(), built("pytorch.py")],
            Contender::BareStaged => vec![built("bare"), "staged".into()],
            Contender::BareShared => vec![built("bare"), "shared".into()],
            Contender::BareTcp => vec![built("bare"), "tcp".into()],
        }
    }
}

/// On Debian the plain names may lead to MPICH.
pub(super) fn open_mpi(tool: &str) -> PathBuf {
    let debian = PathBuf::from(format!("/usr/bin/{tool}.openmpi"));
    if debian.exists() { debian } else { tool.into() }
}
