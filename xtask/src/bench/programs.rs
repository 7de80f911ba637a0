//! Finds and builds what each contender runs.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::contender::Contender;
use super::machine::Machine;
use super::{Options, name_of};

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
    "mpi.c",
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

        let of_ci = Some(installed("torch/bin/python")).filter(|python| python.exists());
        let python = options.python.clone().or(of_ci);
        let python = python.unwrap_or_else(|| "python3".into());
        let programs = Self { folder, worker: worker.to_owned(), python };
        programs.compile(HARNESS, Command::new("cc"), "-shared -fPIC harness.c values.c -lm")?;
        Ok(programs)
    }

    /// How to install the contender, if that is still to do.
    pub(super) fn missing(&self, contender: Contender) -> Option<&'static str> {
        let (program, arguments, remedy): (PathBuf, &[&str], _) = match contender {
            Contender::OpenMpi | Contender::UntunedMpi => (
                mpi_tool(contender, "mpicc"),
                &["--showme:version"],
                "apt-get install libopenmpi-dev openmpi-bin",
            ),
            Contender::OpenMpi5 => (
                mpi_tool(contender, "mpirun"),
                &["--version"],
                "micromamba create -p ~/.cache/burnring/openmpi5 -c conda-forge openmpi=5",
            ),
            Contender::Mpich => (
                mpi_tool(contender, "mpirun"),
                &["--version"],
                "micromamba create -p ~/.cache/burnring/mpich5 -c conda-forge mpich=5",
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
            Contender::OpenMpi | Contender::OpenMpi5 | Contender::Mpich | Contender::UntunedMpi => {
                let compiler = mpi_tool(contender, "mpicc");
                let libraries = compiler.parent().and_then(Path::parent).map(|it| it.join("lib"));
                let mut command = Command::new(compiler);
                // conda-forge's wrappers ask for a compiler of their own, and MPICH's sets no path.
                command.env("OMPI_CC", "cc").env("MPICH_CC", "cc");
                command.args(libraries.map(|it| format!("-Wl,-rpath,{}", it.display())));
                self.compile(&name_of(&contender), command, &format!("mpi.c {harness}"))
            }
            Contender::Gloo => {
                let arguments = format!("-std=c++17 gloo.cc -lgloo -pthread {harness}");
                self.compile("gloo", Command::new("c++"), &arguments)
            }
            Contender::BareStaged | Contender::BareShared | Contender::BareTcp => {
                self.compile("bare", Command::new("cc"), &format!("bare.c {harness}"))
            }
        }
    }

    fn compile(&self, name: &str, mut command: Command, arguments: &str) -> Result<()> {
        let (program, unfinished) = (self.folder.join(name), self.folder.join("unfinished"));
        if program.exists() {
            return Ok(());
        }
        let compiler = command.get_program().to_owned();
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
        let built = |name: &str| self.folder.join(name).into_os_string();
        match contender {
            Contender::Burnring => vec![self.worker.clone().into()],
            Contender::SharedBuffer => vec![self.worker.clone().into(), "shared".into()],
            Contender::OpenMpi | Contender::OpenMpi5 | Contender::Mpich | Contender::UntunedMpi => {
                vec![built(&name_of(&contender))]
            }
            Contender::Gloo => vec![built("gloo")],
            Contender::Pytorch => vec![self.python.clone().into(), built("pytorch.py")],
            Contender::BareStaged => vec![built("bare"), "staged".into()],
            Contender::BareShared => vec![built("bare"), "shared".into()],
            Contender::BareTcp => vec![built("bare"), "tcp".into()],
        }
    }
}

/// A program of the MPI library that `contender` uses.
pub(super) fn mpi_tool(contender: Contender, tool: &str) -> PathBuf {
    // On Debian the plain names may lead to MPICH.
    let debian = PathBuf::from(format!("/usr/bin/{tool}.openmpi"));
    match contender {
        Contender::OpenMpi5 => installed("openmpi5/bin").join(tool),
        Contender::Mpich => installed("mpich5/bin").join(tool),
        _ if debian.exists() => debian,
        _ => tool.into(),
    }
}

/// A path among what `.ci/run` installs.
fn installed(path: &str) -> PathBuf {
    std::env::home_dir().unwrap_or_default().join(".cache/burnring").join(path)
}
