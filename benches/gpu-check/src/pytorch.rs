//! PyTorch as a peer: a Python process beside each rank, which times collectives when told to.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use burnring::ProcessGroup;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

const SCRIPT: &str = include_str!("torch_peer.py");

#[derive(Deserialize, Serialize)]
pub(crate) struct Installation {
    pub(crate) version: String,
    /// `None` if it cannot use a card.
    pub(crate) nccl_version: Option<String>,
    /// `None` also if NCCL is linked into it.
    pub(crate) nccl_file: Option<PathBuf>,
}

pub(crate) fn find(python: &Path) -> Result<Installation> {
    let missing = || format!("{} has no PyTorch (see --python)", python.display());
    let output = script(python).arg("describe").output().with_context(missing)?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", missing(), errors.lines().last().unwrap_or(""));
    serde_json::from_slice(&output.stdout).with_context(missing)
}

fn script(python: &Path) -> Command {
    let mut command = Command::new(python);
    command.args(["-c", SCRIPT]);
    command
}

pub(crate) struct Peer {
    process: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    /// The peers meet through a file, since PyTorch's TCP store listens on every interface.
    _store: TempDir,
}

impl Peer {
    /// All ranks call this. Each peer has the rank of the process that starts it.
    pub(crate) fn start(group: &ProcessGroup, python: &Path, backend: &str) -> Result<Self> {
        let store = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
        let files = group.all_gather_object(&store.path().join("store"))?;
        let mut command = script(python);
        command.arg(backend).arg(&files[0]).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.envs(cfg!(target_os = "linux").then_some(("GLOO_SOCKET_IFNAME", "lo")));
        let mut process = command.spawn().context("cannot start Python")?;
        let requests = process.stdin.take().expect("it is piped");
        let replies = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { process, requests, replies, _store: store })
    }

    /// The seconds of `calls` calls of `collective`, whose larger tensor has `len` values of f32.
    pub(crate) fn time(&mut self, collective: &str, len: usize, calls: usize) -> Result<f64> {
        let (request, mut reply) = (format!("{collective} {len} {calls}\n"), String::new());
        let sent = self.requests.write_all(request.as_bytes());
        sent.and_then(|()| self.replies.read_line(&mut reply)).context("PyTorch has ended")?;
        reply.trim().parse().with_context(|| format!("PyTorch did not time {collective}"))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
