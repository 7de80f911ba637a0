//! The job's secret.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burnring_control::{Resolved, read_token_file};

use super::Options;

/// The token to give this host's ranks, or `None` where what they inherit is enough.
pub(super) fn choose(
    options: &Options,
    settings: &Resolved,
    node: usize,
) -> Result<Option<String>> {
    if let Some(path) = &options.token_file {
        if node == 0 {
            create_if_missing(path)?;
        }
        ensure!(path.exists(), "the token file {path:?} is missing: copy it from node 0");
        return Ok(Some(read_token_file(path)?));
    }
    if options.nnodes() == 1 {
        return fresh().map(Some);
    }
    ensure!(
        settings.may_span_hosts,
        "a job on several hosts needs a secret: add `--token-file job.token` (node 0 creates it), \
         or set BURNRING_TOKEN, or BURNRING_INSECURE=1 on a network that you trust"
    );
    Ok(None)
}

/// Writes a new token to a file that only its owner can read, unless the file is there.
pub(crate) fn create_if_missing(path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    create(path).with_context(|| format!("cannot create the token file {path:?}"))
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
