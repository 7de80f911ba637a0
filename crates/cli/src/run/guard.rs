//! Splits the launcher into two processes, so that either can clean up when the other is killed.
//!
//! The *guard* is the process that the user started. It stays with the shell and passes signals on.
//! The *supervisor* is its child and the parent of the ranks. It has a session of its own, so a key
//! pressed at the terminal reaches a rank once, by forwarding, and a SIGKILL to the shell's whole
//! job spares it for long enough to end the ranks' descendants.
//!
//! If both are killed at once, the ranks die but their children do not.

use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, waitpid};
use signal_hook::consts::*;
use signal_hook::iterator::Signals;

use super::outcome::Ending;
use super::processes;

/// Something that the supervisor must act on.
pub(super) enum Event {
    Signal(c_int),
    /// The guard is gone, so nobody is waiting for the job.
    Abandoned,
    /// All output has been written.
    Flushed,
}

/// The supervisor's inbox.
pub(super) struct Events {
    pub(super) sender: Sender<Event>,
    pub(super) receiver: Receiver<Event>,
}

/// Calls `supervise` in a new process. Both processes return, with the same exit code.
pub(super) fn run(supervise: impl FnOnce(Events) -> Result<ExitCode>) -> Result<ExitCode> {
    let (lifeline, held) = io::pipe().context("cannot make a pipe")?;
    // A shell that `exec`s the launcher leaves it children that are no part of the job.
    let strangers = processes::children();
    processes::adopt_orphans();
    match processes::fork().context("cannot start the supervisor")? {
        Some(supervisor) => guard(supervisor, &strangers, held),
        None => {
            drop(held);
            rustix::process::setsid().context("cannot start a session")?;
            processes::adopt_orphans();
            supervise(listen(lifeline).context("cannot listen for signals")?)
        }
    }
}

fn guard(supervisor: Pid, strangers: &[Pid], mut lifeline: PipeWriter) -> Result<ExitCode> {
    let mut signals = catch_signals().context("cannot listen for signals")?;
    let _ = lifeline.write_all(&[0]);
    let ending = loop {
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            break Ending::from(status);
        }
        for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
            processes::signal(supervisor, signal);
            if signal == SIGTSTP {
                processes::signal(rustix::process::getpid(), SIGSTOP);
            }
        }
    };
    processes::kill_descendants(strangers);
    match ending {
        Ending::Code(code) => Ok(code.into()),
        Ending::Signal(_) => bail!("the supervisor {ending}, so its ranks were killed"),
    }
}

fn listen(mut lifeline: PipeReader) -> io::Result<Events> {
    let (sender, receiver) = channel();
    let mut signals = catch_signals()?;
    // No rank may start while a signal that is meant for it would still kill the guard.
    lifeline.read_exact(&mut [0])?;
    let on_signal = sender.clone();
    thread::Builder::new().spawn(move || {
        signals.forever().try_for_each(|signal| on_signal.send(Event::Signal(signal)))
    })?;
    let on_abandon = sender.clone();
    thread::Builder::new().spawn(move || {
        // Nothing more is written, so this returns when the guard's end closes.
        let _ = io::copy(&mut lifeline, &mut io::sink());
        on_abandon.send(Event::Abandoned)
    })?;
    Ok(Events { sender, receiver })
}

fn catch_signals() -> io::Result<Signals> {
    let always = [SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT];
    // Under `nohup` a hang-up must stay ignored.
    let hang_up = (!burnring_control::hang_up_is_ignored()).then_some(SIGHUP);
    Signals::new(always.into_iter().chain(hang_up))
}
