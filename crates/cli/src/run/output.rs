//! Relays the ranks' output line by line, each line behind its rank, and copies it to their logs.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::logs::Log;

/// A longer line is broken, so that a rank that never ends its line cannot use up memory.
const MAX_LINE_BYTES: usize = 16 << 20;

/// One lock for both streams, because they often lead to one file, where long writes would mix.
static WRITING: Mutex<()> = Mutex::new(());

/// Whether a signal has asked the job to stop, so that the ranks may be saving.
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// A full disk fails every write to every log, and one warning says it all.
static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// Ctrl-C ends the `tee` in `burnring run … | tee log` too, which may show up to this long before
/// the signal does.
const SIGNAL_LAG: Duration = Duration::from_secs(1);

/// A thread for each piped stream of each rank, and one for the launcher's own lines.
pub(super) struct Relays {
    /// Without one there are no prefixes, and bytes pass as they come.
    rank_width: Option<usize>,
    threads: Vec<JoinHandle<io::Result<()>>>,
    news: mpsc::Sender<String>,
    loss: Option<io::Error>,
}

impl Relays {
    pub(super) fn new(world_size: usize, has_prefixes: bool) -> io::Result<Self> {
        let (news, lines) = mpsc::channel();
        let herald = thread::Builder::new().spawn(|| {
            for line in lines {
                let _turn = WRITING.lock();
                crate::console::say(line);
            }
            Ok(())
        })?;
        let rank_width = has_prefixes.then(|| (world_size - 1).to_string().len());
        Ok(Self { rank_width, threads: vec![herald], news, loss: None })
    }

    /// Writes a line of the launcher's own, without waiting for whoever reads it.
    pub(super) fn announce(&self, line: String) {
        let _ = self.news.send(line);
    }

    /// From now on, output that cannot be written is dropped, and no rank's `println!` fails.
    pub(super) fn outlast_readers(&self) {
        IS_STOPPING.store(true, Ordering::Relaxed);
    }

    pub(super) fn add(
        &mut self,
        rank: usize,
        child: &mut Child,
        log: Option<Arc<Log>>,
    ) -> io::Result<()> {
        // Those of ranks that were replaced would otherwise pile up.
        let ended = self.threads.extract_if(.., |thread| thread.is_finished());
        self.loss = last_loss(ended).or(self.loss.take());
        let lines = || self.rank_width.map(|width| Lines::new(&format!("[{rank:>width$}] ")));
        if let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) {
            self.threads.push(spawn_relay(stdout, log.clone(), lines(), io::stdout())?);
            self.threads.push(spawn_relay(stderr, log, lines(), io::stderr())?);
        }
        Ok(())
    }

    /// Waits until all output has been written or refused.
    pub(super) fn finish(self) {
        drop(self.news);
        if let Some(error) = last_loss(self.threads.into_iter()).or(self.loss) {
            crate::console::say(format_args!("some of the ranks' output was lost: {error}"));
        }
    }
}

fn last_loss(threads: impl Iterator<Item = JoinHandle<io::Result<()>>>) -> Option<io::Error> {
    threads.filter_map(|thread| thread.join().ok()?.err()).last()
}

fn spawn_relay(
    from: impl Read + Send + 'static,
    log: Option<Arc<Log>>,
    lines: Option<Lines>,
    to: impl Write + Send + 'static,
) -> io::Result<JoinHandle<io::Result<()>>> {
    thread::Builder::new().spawn(move || relay(from, log.as_deref(), lines, to))
}

/// When the reader of `to` has gone this closes `from`, so the rank meets what it would with no
/// launcher. Any other failure, such as a closed terminal or a full disk, costs only the output.
fn relay(
    from: impl Read,
    log: Option<&Log>,
    mut lines: Option<Lines>,
    mut to: impl Write,
) -> io::Result<()> {
    let mut from = BufReader::with_capacity(64 << 10, from);
    let (mut outcome, mut closed_at) = (Ok(()), None);
    loop {
        let bytes = match from.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        };
        let count = bytes.len();
        // The log comes first, because `to` may block.
        if let Some(Err(error)) = log.map(|log| log.append(bytes))
            && !HAS_WARNED.swap(true, Ordering::Relaxed)
        {
            let _turn = WRITING.lock();
            crate::console::say(format_args!("{error:#}; the job goes on, with gaps in its logs"));
        }
        // The end of the stream ends an unfinished line, just as a carriage return does.
        let whole = lines.as_mut().map(|lines| lines.push(if count == 0 { b"\r" } else { bytes }));
        let shown = whole.as_deref().unwrap_or(bytes);
        if !shown.is_empty() {
            let _turn = WRITING.lock();
            match to.write_all(shown).and_then(|()| to.flush()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    closed_at.get_or_insert_with(Instant::now);
                }
                written => outcome = outcome.and(written),
            }
        }
        let is_unread = closed_at.is_some_and(|at| at.elapsed() > SIGNAL_LAG);
        if count == 0 || (is_unread && !IS_STOPPING.load(Ordering::Relaxed)) {
            return outcome;
        }
        from.consume(count);
    }
}

/// Cuts a stream into prefixed lines. A carriage return ends a line too, so that each update of a
/// progress bar appears at once and overwrites no other rank's output.
struct Lines {
    prefix: String,
    unfinished: Vec<u8>,
    /// The last line was ended by something else than a newline, so a newline now is part of that.
    ended_early: bool,
}

impl Lines {
    fn new(prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), unfinished: Vec::new(), ended_early: false }
    }

    /// Returns the lines that `bytes` complete.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut whole = Vec::new();
        for &byte in bytes {
            if !matches!(byte, b'\n' | b'\r') {
                self.unfinished.push(byte);
                if self.unfinished.len() < MAX_LINE_BYTES {
                    continue;
                }
            }
            if !self.unfinished.is_empty() || (byte == b'\n' && !self.ended_early) {
                whole.extend_from_slice(self.prefix.as_bytes());
                whole.append(&mut self.unfinished);
                whole.push(b'\n');
                self.ended_early = true;
            }
            self.ended_early &= byte != b'\n';
        }
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_do_not_depend_on_how_the_stream_is_cut() {
        let stream = b"a\n\nb\r\n\r\n\r10%\r20%\r\n\xff\n";
        for size in 1..=stream.len() {
            let mut lines = Lines::new("> ");
            let output: Vec<u8> = stream.chunks(size).flat_map(|part| lines.push(part)).collect();
            assert_eq!(output, b"> a\n> \n> b\n> \n> 10%\n> 20%\n> \xff\n");
        }
    }

    #[test]
    fn an_endless_line_is_broken_at_the_limit() {
        let mut lines = Lines::new("> ");
        assert_eq!(lines.push(&vec![b'x'; MAX_LINE_BYTES + 1]).len(), MAX_LINE_BYTES + 3);
        assert_eq!(lines.push(b"\n"), b"> x\n");
    }
}
