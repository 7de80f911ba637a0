//! Runs the processes of one check.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;

use crate::checks::Check;

/// After one process has failed, the others have this long to say what they saw.
const GRACE: Duration = Duration::from_secs(5);

/// This program as each of `count` ranks on loopback, with the flags that it has itself.
pub(crate) fn ranks(check: Check, count: usize, adapter: Option<usize>) -> Result<Vec<Command>> {
    let port = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
    let port = port.context("cannot listen on loopback")?.port();
    let check = check.to_possible_value().context("every check has a name")?;
    let rank = |rank: usize| {
        let mut command = this_program()?;
        command.args(std::env::args_os().skip(1)).args(["--rank-of", check.get_name()]);
        command.args(adapter.map(|number| format!("--on-adapter={number}")));
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
        command.env("WORLD_SIZE", count.to_string()).env("LOCAL_WORLD_SIZE", count.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        Ok(command)
    };
    (0..count).map(rank).collect()
}

/// It takes none of burnring's settings from the user's environment.
pub(crate) fn this_program() -> Result<Command> {
    let own = std::env::current_exe().context("cannot find this program's own file")?;
    let mut command = Command::new(own);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("BURNRING_") {
            command.env_remove(name);
        }
    }
    command.env_remove("WORLD_SIZE").env("BURNRING_TRACE_DIR", "off").stdin(Stdio::null());
    Ok(command)
}

/// Returns the standard output of all `commands` if all succeed, and else all that they wrote.
pub(crate) fn run(commands: Vec<Command>, limit: Duration) -> Result<String> {
    let mut processes = commands.into_iter().map(Process::start).collect::<Result<Vec<_>>>()?;
    let mut deadline = Instant::now() + limit;
    let statuses = loop {
        let statuses = processes.iter_mut().map(|process| process.child.try_wait());
        let statuses = statuses.collect::<Result<Vec<_>, _>>()?;
        if statuses.iter().flatten().any(|status| !status.success()) {
            deadline = deadline.min(Instant::now() + GRACE);
        }
        if statuses.iter().all(Option::is_some) || Instant::now() >= deadline {
            break statuses;
        }
        std::thread::sleep(Duration::from_millis(20));
    };

    let (mut notes, mut complaints) = (String::new(), String::new());
    for (rank, (process, status)) in processes.iter_mut().zip(statuses).enumerate() {
        let (output, errors) = (read(&mut process.output)?, read(&mut process.errors)?);
        let end = match status {
            Some(status) if status.success() => {
                notes += &output;
                continue;
            }
            Some(status) => format!("ended with {status}"),
            None => "did not end in time".to_owned(),
        };
        complaints += &format!("process {rank} {end}\n{output}{errors}");
    }
    if !complaints.is_empty() {
        bail!(complaints);
    }
    Ok(notes)
}

/// It writes to files, since a pipe that nobody reads would hold it up.
struct Process {
    child: Child,
    output: File,
    errors: File,
}

impl Process {
    fn start(mut command: Command) -> Result<Self> {
        let file = || tempfile::tempfile().context("cannot make a temporary file; set TMPDIR");
        let (output, errors) = (file()?, file()?);
        let child = command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn();
        let child = child.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Self { child, output, errors })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read(file: &mut File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
