//! Runs cargo and other programs.

use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

/// A cargo command, with `words` split at spaces.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` describes xtask in these. Some build scripts watch them and would run again.
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command.args(words.split(' '));
    command
}

/// Builds `packages` in release, and returns the paths of `programs`.
pub(crate) fn build<const N: usize>(
    packages: &[&str],
    programs: [&str; N],
) -> Result<[PathBuf; N]> {
    build_selection(packages.iter().flat_map(|package| ["-p", package]), programs)
}

/// Builds `programs` in release with the whole workspace's features, so that they share one Burn.
pub(crate) fn build_in_workspace<const N: usize>(programs: [&str; N]) -> Result<[PathBuf; N]> {
    build_selection(std::iter::once("--workspace"), programs)
}

pub(crate) fn build_selection<'a, const N: usize>(
    selection: impl Iterator<Item = &'a str>,
    programs: [&str; N],
) -> Result<[PathBuf; N]> {
    build_with(selection.chain(["--release"]).map(str::to_owned), programs)
}

/// The arguments of `cargo build` for optimised programs that use a GPU, which all share one Burn.
pub(crate) fn for_gpus(has_fusion: bool) -> Vec<String> {
    // Cargo takes the features of a selected package's own dependencies, and the last brings CubeCL's.
    let packages = ["cli", "gpt", "gpu-check", "wgpu"].map(|it| format!("--package=burnring-{it}"));
    let fusion = has_fusion.then(|| "--features=burn/fusion".to_owned());
    ["--profile=gpu".to_owned()].into_iter().chain(packages).chain(fusion).collect()
}

/// Runs `cargo build` with `arguments`, and returns the paths of `programs`.
pub(crate) fn build_with<const N: usize>(
    arguments: impl IntoIterator<Item = String>,
    programs: [&str; N],
) -> Result<[PathBuf; N]> {
    let mut command = cargo("build --message-format=json-render-diagnostics");
    command.args(arguments).args(programs.map(|program| format!("--bin={program}")));
    let built: Vec<PathBuf> = read(&mut command)?
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect();
    let find = |name| built.iter().find(|path| path.file_stem().is_some_and(|stem| stem == name));
    let paths: Vec<PathBuf> = programs.into_iter().filter_map(find).cloned().collect();
    paths.try_into().ok().with_context(|| format!("cargo did not build all of {programs:?}"))
}

/// Runs a command that must succeed.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    read(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs a command that must succeed, and returns its standard output.
pub(crate) fn read(command: &mut Command) -> Result<String> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The exit code that passes `status` on.
pub(crate) fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1))
}
