//! Which of the workspace's features build on this machine.

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::workspace::{Package, Workspace};

/// Burn's CUDA backend downloads LLVM while it builds, so this is only ever built on request.
const ON_REQUEST: [&str; 1] = ["cuda"];

/// A feature that links a library of the system. The package `burnring-<feature>` needs it too.
pub(crate) struct Linked {
    pub(crate) feature: &'static str,
    pub(crate) how_to_install: &'static str,
    pub(crate) is_installed: fn() -> bool,
}

pub(crate) const LINKED: [Linked; 2] = [
    Linked {
        feature: "mpi",
        how_to_install: "apt-get install libopenmpi-dev openmpi-bin libclang-dev",
        is_installed: || has_mpi() && has_libclang(),
    },
    Linked {
        feature: "gloo",
        how_to_install: "apt-get install libgloo-dev g++",
        is_installed: has_gloo,
    },
];

/// All of the workspace that builds here.
pub(crate) struct Selection {
    /// For cargo, in place of `--workspace --all-features`.
    pub(crate) arguments: Vec<String>,
    pub(crate) missing: Vec<&'static Linked>,
}

impl Selection {
    pub(crate) fn find() -> Result<Self> {
        let missing = LINKED.iter().filter(|linked| !(linked.is_installed)()).collect();
        Ok(Self::of(&Workspace::read()?.packages, missing))
    }

    fn of(packages: &[Package], missing: Vec<&'static Linked>) -> Self {
        let mut arguments = vec!["--workspace".to_owned()];
        let lacks = |feature: &str| missing.iter().any(|linked| linked.feature == feature);
        for Package { name, features, .. } in packages {
            if name.strip_prefix("burnring-").is_some_and(lacks) {
                arguments.push(format!("--exclude={name}"));
                continue;
            }
            let built =
                features.keys().filter(|it| !lacks(it) && !ON_REQUEST.contains(&it.as_str()));
            arguments.extend(built.map(|feature| format!("--features={name}/{feature}")));
        }
        Self { arguments, missing }
    }
}

impl Linked {
    /// The line that says what was left out for lack of it.
    pub(crate) fn skipped(&self) -> String {
        format!("SKIPPED the {} backend: {}", self.feature, self.how_to_install)
    }
}

/// Looks where the `mpi` crate does. Open MPI's wrapper adds its folders only if some argument is no
/// option, as the `c` is.
fn has_mpi() -> bool {
    ["MPI_PKG_CONFIG", "CRAY_MPICH_DIR"].iter().any(|name| env::var_os(name).is_some())
        || finds_header(Command::new(program("MPICC", "mpicc")).args(["-x", "c"]), "mpi.h")
}

/// With it the `mpi` crate reads `mpi.h`. Other systems have it with their compiler.
fn has_libclang() -> bool {
    let lists_it = |ldconfig| {
        let output = Command::new(ldconfig).arg("-p").output();
        output.is_ok_and(|output| {
            let list = String::from_utf8_lossy(&output.stdout);
            list.replace("libclang-cpp", "").contains("libclang")
        })
    };
    !cfg!(target_os = "linux")
        || env::var_os("LIBCLANG_PATH").is_some()
        || ["ldconfig", "/sbin/ldconfig"].into_iter().any(lists_it)
}

fn has_gloo() -> bool {
    let mut compiler = Command::new(program("CXX", "c++"));
    if let Some(root) = env::var_os("GLOO_ROOT") {
        compiler.arg("-I").arg(Path::new(&root).join("include"));
    }
    finds_header(compiler.arg("-xc++"), "gloo/config.h")
}

fn program(variable: &str, usual: &str) -> OsString {
    env::var_os(variable).unwrap_or_else(|| usual.into())
}

fn finds_header(compiler: &mut Command, header: &str) -> bool {
    compiler.args(["-E", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    compiler.spawn().is_ok_and(|mut child| {
        let source = child.stdin.take().map(|mut input| writeln!(input, "#include <{header}>"));
        child.wait().is_ok_and(|status| status.success()) && matches!(source, Some(Ok(())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_built_is_left_out() {
        let packages = [
            Package::made_up("burnring", "crates/burnring", &["cuda", "gloo", "mpi"]),
            Package::made_up("burnring-gloo", "crates/comm/gloo", &[]),
            Package::made_up("burnring-mpi", "crates/comm/mpi", &[]),
        ];
        let selection = Selection::of(&packages, vec![&LINKED[0]]);
        let expected = ["--workspace", "--features=burnring/gloo", "--exclude=burnring-mpi"];
        assert_eq!(selection.arguments, expected);
    }
}
