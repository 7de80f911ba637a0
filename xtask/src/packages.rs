//! The published crates as a user gets them: packaged, and unpacked apart from the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{cargo, run};
use crate::workspace::Workspace;

/// A workspace of the unpacked archives.
pub(crate) struct Packages {
    pub(crate) root: PathBuf,
    /// The table of a manifest that makes them stand in for a registry's.
    pub(crate) patch: String,
}

impl Packages {
    /// Packages the working tree. Cargo's own verification is left out, since it would build Burn
    /// again for nearly every crate: the caller compiles them.
    pub(crate) fn unpack(workspace: &Workspace) -> Result<Self> {
        let (published, others): (Vec<_>, Vec<_>) =
            workspace.packages.iter().partition(|package| package.is_published());
        let mut command = cargo("package --workspace --locked --no-verify --allow-dirty");
        run(command.args(others.iter().map(|package| format!("--exclude={}", package.name))))?;

        let root = empty_folder(workspace, "unpacked")?;
        let mut patch = "[patch.crates-io]\n".to_owned();
        for package in published {
            let stem = format!("{}-{}", package.name, package.version);
            let archive = workspace.target_directory.join(format!("package/{stem}.crate"));
            // With the archive's fixed dates, cargo would take changed files for built.
            run(Command::new("tar").arg("-xzmf").arg(archive).current_dir(&root))?;
            patch += &format!("{}.path = {}\n", package.name, quoted(&root.join(stem))?);
        }
        let members = "[workspace]\nresolver = \"3\"\nmembers = [\"burnring-*\"]\n";
        fs::write(root.join("Cargo.toml"), [members, PROFILE, &patch].join("\n"))?;
        fs::copy(workspace.root.join("Cargo.lock"), root.join("Cargo.lock"))?;
        Ok(Self { root, patch })
    }
}

/// As the checkout builds its dependencies, so that those with the same features are built once.
pub(crate) const PROFILE: &str = "[profile.dev]\ndebug = false\n";

/// Makes or empties a folder in the build folder. Each new path would add its own builds there.
fn empty_folder(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    let folder = workspace.target_directory.join(name);
    let removed = if folder.exists() { fs::remove_dir_all(&folder) } else { Ok(()) };
    let made = removed.and_then(|()| fs::create_dir_all(&folder));
    made.with_context(|| format!("cannot empty {}", folder.display()))?;
    Ok(folder)
}

/// A path as a string of TOML, whose escapes include JSON's.
fn quoted(path: &Path) -> Result<String> {
    Ok(serde_json::to_string(path)?)
}
