//! Crates that are no members of the workspace, and so see burnring as a user's crate does.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{cargo, run};
use crate::workspace::Workspace;

pub(crate) struct Outside {
    pub(crate) folder: &'static str,
    pub(crate) builds_here: bool,
}

impl Outside {
    pub(crate) fn lint(&self) -> Result<()> {
        run(cargo("fmt --check").current_dir(self.path()))?;
        if !self.builds_here {
            println!("{}", self.skipped());
            return Ok(());
        }
        // `cargo clippy` would go through all dependencies once more, for their metadata alone. A build
        // with clippy as the compiler leaves them ready for the tests.
        let mut command = self.cargo("build --all-targets")?;
        command.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
        run(command.env("CLIPPY_ARGS", "-Dwarnings"))
    }

    /// A cargo command for this crate, which builds in the workspace's target folder.
    pub(crate) fn cargo(&self, words: &str) -> Result<Command> {
        // A lock file of its own would go stale whenever one of our crates gained a dependency.
        std::fs::copy(root().join("Cargo.lock"), self.path().join("Cargo.lock"))
            .with_context(|| format!("cannot copy Cargo.lock to {}", self.folder))?;
        let mut command = cargo(words);
        command
            .current_dir(self.path())
            .env("CARGO_TARGET_DIR", Workspace::read()?.target_directory);
        Ok(command)
    }

    pub(crate) fn skipped(&self) -> String {
        format!("SKIPPED {}: it does not build on this system", self.folder)
    }

    fn path(&self) -> PathBuf {
        root().join(self.folder)
    }
}

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}
