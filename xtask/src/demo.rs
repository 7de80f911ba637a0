//! `cargo xtask demo`: trains the example GPT under `burnring run`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::{cargo, hosts};

const USAGE: &str = "\
Usage: cargo xtask demo [--ranks N] [--hosts N] [OPTIONS] [the example's options]

      --ranks <N>         Processes to train on [default: 2]
      --hosts <N>         Divide them among network namespaces, so that they use TCP (needs root)
      --min-ranks <M>     Go on after a rank fails, while this many remain
      --max-restarts <K>  Replace failed ranks, this many times on each host
";

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Options {
    /// `--ranks`, `--hosts`, `--min-ranks` and `--max-restarts`, anywhere among the example's own flags
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub(crate) fn run(Options { mut flags }: Options) -> Result<ExitCode> {
    let ranks = take_count(&mut flags, "--ranks", 1)?.unwrap_or(2);
    let host_count = take_count(&mut flags, "--hosts", 1)?.unwrap_or(1);
    anyhow::ensure!(ranks % host_count == 0, "--ranks {ranks} is not a multiple of --hosts");
    let mut launcher_flags = vec!["--no-summary".to_owned()];
    for (flag, least) in [("--min-ranks", 1), ("--max-restarts", 0)] {
        let count = take_count(&mut flags, flag, least)?;
        launcher_flags.extend(count.map(|count| format!("{flag}={count}")));
    }
    let [burnring, example] =
        cargo::build(&["burnring-gpt", "burnring-cli"], ["burnring", "burnring-gpt"])?;

    if flags.iter().any(|flag| flag == "--help" || flag == "-h") {
        println!("{USAGE}");
        return Ok(cargo::exit_code(Command::new(example).args(flags).status()?));
    }
    flags.insert(0, example.into());
    if host_count > 1 {
        let hosts = xtask::Hosts::new(host_count)?;
        return hosts::launch(&burnring, &hosts, ranks / host_count, &launcher_flags, &flags);
    }
    let mut launcher = Command::new(burnring);
    launcher.args(["run", "-n", &ranks.to_string(), "--no-prefix"]).args(launcher_flags);
    launcher.arg("--").args(flags);
    // Becoming the launcher lets a signal that is meant for the demo reach it.
    #[cfg(unix)]
    let status = Err(std::os::unix::process::CommandExt::exec(&mut launcher));
    #[cfg(not(unix))]
    let status = launcher.status();
    status.map(cargo::exit_code).context("cannot start burnring")
}

/// Removes every `flag N` and `flag=N`, and returns the last number.
fn take_count(flags: &mut Vec<OsString>, flag: &str, least: usize) -> Result<Option<usize>> {
    let mut count = None;
    let mut words = std::mem::take(flags).into_iter();
    while let Some(word) = words.next() {
        let value = match word.to_str().and_then(|word| word.strip_prefix(flag)) {
            Some("") => words.next().unwrap_or_default().to_string_lossy().into_owned(),
            Some(rest) if rest.starts_with('=') => rest[1..].to_owned(),
            _ => {
                flags.push(word);
                continue;
            }
        };
        let number = value.trim().parse().ok().filter(|&number| number >= least);
        count = Some(
            number.with_context(|| format!("{flag} needs a number from {least}, not {value:?}"))?,
        );
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_found_anywhere_among_the_examples_flags() {
        let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
        for line in ["--ranks 3 --steps 5", "--steps 5 --ranks=3", "--ranks 1 --steps 5 --ranks 3"]
        {
            let mut flags = words(line);
            assert_eq!(take_count(&mut flags, "--ranks", 1).unwrap(), Some(3));
            assert_eq!(flags, words("--steps 5"));
        }
        for line in ["--ranks", "--ranks 0", "--ranks --json"] {
            assert!(take_count(&mut words(line), "--ranks", 1).is_err());
        }
    }
}
