//! The job's secret.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::meeting::variable;

const MAX_FILE_BYTES: usize = 4096;

/// The token that this host's ranks get, or `None` where the user has asked to go without.
pub(super) fn choose(file: Option<&Path>, hosts: usize, node: usize) -> Result<Option<String>> {
    if let Some(path) = file {
        if node == 0 && !path.exists() {
            create(path).with_context(|| format!("cannot create the token file {path:?}"))?;
        }
        ensure!(path.exists(), "the token file {path:?} is missing: copy it from node 0");
        return read(path).with_context(|| format!("cannot use the token file {path:?}")).map(Some);
    }
    if hosts == 1 {
        return fresh().map(Some);
    }
    let insecure = variable("BURNRING_INSECURE").is_some_and(|value| {
        ["1", "true", "yes", "on"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
    });
    match variable("BURNRING_TOKEN") {
        None if !insecure => bail!(
            "a job on several hosts needs a secret: add `--token-file job.token` (node 0 creates \
             it), or set BURNRING_TOKEN, or BURNRING_INSECURE=1 on a network that you trust"
        ),
        token => Ok(token),
    }
}

fn fresh() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).context("the system gave no random bytes for a token")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

fn create(path: &Path) -> Result<()> {
    let token = fresh()?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create_new(true).open(path)?;
    Ok(file.write_all(format!("{token}\n").as_bytes())?)
}

fn read(path: &Path) -> Result<String> {
    let text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES as u64 + 1))?;
    ensure!(text.len() <= MAX_FILE_BYTES, "it is longer than {MAX_FILE_BYTES} bytes");
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(!token.contains(char::is_control), "it must hold one line of text");
    Ok(token.to_owned())
}
