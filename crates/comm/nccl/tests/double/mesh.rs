//! Messages between the members of a communicator.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use crate::{rule, wait_until};

/// Every method gives `None` once `aborted` is set.
pub(crate) struct Mesh {
    aborted: &'static AtomicBool,
    /// To each rank, this one too.
    outgoing: Vec<UnixStream>,
    incoming: Vec<Mutex<mpsc::Receiver<Vec<u8>>>>,
}

impl Mesh {
    pub(crate) fn connect(
        id: &str,
        (rank, size): (usize, usize),
        aborted: &'static AtomicBool,
    ) -> Option<Self> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{id}/{rank}")).unwrap();
        let listener = UnixListener::bind_addr(&address(rank)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let dial = |peer| {
            let mut socket = retry(aborted, || UnixStream::connect_addr(&address(peer)).ok())?;
            let _ = socket.write_all(&[rank as u8]);
            Some(socket)
        };
        let outgoing = (0..size).map(dial).collect::<Option<_>>()?;
        let (senders, incoming): (Vec<_>, Vec<_>) = (0..size).map(|_| mpsc::channel()).unzip();
        for _ in 0..size {
            let (socket, _) = retry(aborted, || listener.accept().ok())?;
            let senders = senders.clone();
            std::thread::spawn(move || read_messages(socket, &senders));
        }
        Some(Self { aborted, outgoing, incoming: incoming.into_iter().map(Mutex::new).collect() })
    }

    /// `label` says what the message is for, which its receiver must agree with.
    pub(crate) fn send(&self, peer: usize, label: &str, bytes: &[u8]) {
        let len = ((label.len() + 1 + bytes.len()) as u64).to_le_bytes();
        let message = [&len, label.as_bytes(), b"\n", bytes].concat();
        let _ = (&self.outgoing[peer]).write_all(&message);
    }

    pub(crate) fn receive(&self, peer: usize, label: &str) -> Option<Vec<u8>> {
        let incoming = self.incoming[peer].lock().unwrap();
        let mut message =
            retry(self.aborted, || incoming.recv_timeout(Duration::from_millis(5)).ok())?;
        let bytes = message.split_off(message.iter().position(|byte| *byte == b'\n')? + 1);
        let other = String::from_utf8_lossy(&message);
        rule!(other.trim() == label, "{label} met {other} of rank {peer}");
        Some(bytes)
    }

    /// What every rank passed.
    pub(crate) fn gather(&self, label: &str, bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
        let ranks = 0..self.outgoing.len();
        ranks.clone().for_each(|peer| self.send(peer, label, bytes));
        ranks.map(|peer| self.receive(peer, label)).collect()
    }

    pub(crate) fn close(&self) {
        self.outgoing.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

fn retry<T>(aborted: &AtomicBool, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let mut result = None;
    wait_until(|| {
        result = attempt();
        result.is_some() || aborted.load(SeqCst)
    });
    result
}

fn read_messages(mut socket: UnixStream, inboxes: &[mpsc::Sender<Vec<u8>>]) -> Option<()> {
    let (mut peer, mut len) = ([0], [0; 8]);
    socket.read_exact(&mut peer).ok()?;
    loop {
        socket.read_exact(&mut len).ok()?;
        let mut message = vec![0; u64::from_le_bytes(len) as usize];
        socket.read_exact(&mut message).ok()?;
        inboxes[usize::from(peer[0])].send(message).ok()?;
    }
}
