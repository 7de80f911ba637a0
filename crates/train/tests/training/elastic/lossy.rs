//! A transport that can lose a rank's last bytes to one peer, as a crash can.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use burnring_core::{CommResult, Link, Rank, Transport};
use burnring_group::{Settings, register_transport};

use super::job::{shared, within_deadline};

/// The rank whose incoming bytes are counted, and lost beyond [`LIMIT`].
pub(super) const VICTIM: Rank = 1;
pub(super) static SENT: AtomicUsize = AtomicUsize::new(0);
pub(super) static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub(super) fn choose(settings: Settings) -> Settings {
    register_transport("lossy", |job| Ok(Box::new(Lossy(job.rank())))).unwrap();
    settings.transport("lossy")
}

struct Lossy(Rank);

impl Transport for Lossy {
    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        let connect = |&peer: &Rank| {
            let path = shared(&format!("{}-{}", self.0.min(peer), self.0.max(peer)));
            let stream = match self.0 < peer {
                true => UnixListener::bind(path).unwrap().accept().unwrap().0,
                false => within_deadline(|| UnixStream::connect(&path).ok()).unwrap(),
            };
            stream.set_nonblocking(true).unwrap();
            (peer, Box::new(Stream(peer, BufReader::new(stream))) as Box<dyn Link>)
        };
        Ok(peers.iter().map(connect).collect())
    }
}

struct Stream(Rank, BufReader<UnixStream>);

impl Link for Stream {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = parts.iter().find(|part| !part.is_empty()).unwrap();
        if self.0 != VICTIM {
            return self.1.get_mut().write(bytes);
        }
        let count = match LIMIT.load(SeqCst).saturating_sub(SENT.load(SeqCst)) {
            0 => bytes.len(),
            room => self.1.get_mut().write(&bytes[..room.min(bytes.len())])?,
        };
        SENT.fetch_add(count, SeqCst);
        Ok(count)
    }

    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        let bytes = self.1.fill_buf()?;
        if bytes.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
    }

    fn consume(&mut self, count: usize) {
        self.1.consume(count);
    }
}
