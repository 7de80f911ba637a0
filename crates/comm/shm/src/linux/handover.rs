//! How two ranks come to share a file.
//!
//! The higher rank makes the file, connects to the lower one's socket and sends it with a secret of
//! the job. It never waits for an answer: each rank then says through the store whom it has called,
//! so a listener knows which calls are waiting for it, and ranks that fail leave nobody hanging.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use burnring_core::{Bootstrap, CommResult, Rank};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::doorbell::{receive_with_file, send_with_file};
use super::link::SharedLink;
use super::ring::Mapped;

/// A call is a secret, which also says who calls. Its purpose holds the version of the rings' layout.
type Secret = [u8; 32];

fn secret(bootstrap: &dyn Bootstrap, caller: Rank, listener: Rank) -> Secret {
    bootstrap.secret(&format!("shared memory 2: {caller} calls {listener}"))
}

/// Returns, for each of `peers`, its link or why there is none.
pub(super) fn connect(
    bootstrap: &dyn Bootstrap,
    peers: &[Rank],
    ring_len: usize,
) -> CommResult<Vec<(Rank, io::Result<SharedLink>)>> {
    let (rank, store) = (bootstrap.rank(), bootstrap.store());
    let (lower, higher): (Vec<Rank>, Vec<Rank>) = peers.iter().partition(|peer| **peer < rank);

    let listener = listen();
    store.set(&format!("socket of {rank}"), listener.as_ref().map_or(&[][..], |(_, name)| name))?;

    let mut links = Vec::new();
    let mut called = vec![0; rank];
    let deadline = Instant::now() + bootstrap.connect_timeout().min(PATIENCE);
    for peer in lower {
        let name = store.get_from(peer, &format!("socket of {peer}"))?;
        let link = call(&name, &secret(bootstrap, rank, peer), ring_len, deadline);
        called[peer] = u8::from(link.is_ok());
        links.push((peer, link));
    }
    store.set(&format!("calls of {rank}"), called)?;

    let mut expected = Vec::new();
    for peer in higher {
        if store.get_from(peer, &format!("calls of {peer}"))?.get(rank) == Some(&1) {
            expected.push((peer, secret(bootstrap, peer, rank)));
        } else if let Err(error) = &listener {
            links.push((peer, Err(io::Error::other(error.to_string()))));
        }
    }
    if let Ok((listener, _)) = listener {
        let cause = answer(&listener, &mut expected, &mut links).to_string();
        links.extend(expected.iter().map(|(peer, _)| (*peer, Err(io::Error::other(&*cause)))));
    }
    Ok(links)
}

/// How long a caller tries while strangers keep the listener's queue full.
const PATIENCE: Duration = Duration::from_secs(5);

/// The most calls that wait for one listener.
const BACKLOG: i32 = 4096;

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// Listens on an abstract name that the kernel picks, and returns it.
fn listen() -> io::Result<(OwnedFd, Vec<u8>)> {
    let socket = new_socket()?;
    net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    net::listen(&socket, BACKLOG)?;
    let address = SocketAddrUnix::try_from(net::getsockname(&socket)?)?;
    let name = address.abstract_name().ok_or(io::ErrorKind::AddrNotAvailable)?.to_vec();
    Ok((socket, name))
}

fn call(
    name: &[u8],
    secret: &Secret,
    ring_len: usize,
    deadline: Instant,
) -> io::Result<SharedLink> {
    if name.is_empty() {
        return Err(io::Error::other("the peer has no socket to take it on"));
    }
    let file = Mapped::create_file(ring_len)?;
    let memory = Mapped::new(&file)?;
    let (socket, address) = (new_socket()?, SocketAddrUnix::new_abstract_name(name)?);
    loop {
        match net::connect(&socket, &address) {
            Err(Errno::AGAIN | Errno::INTR) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => break result?,
        }
    }
    send_with_file(&socket, secret, file.as_fd())?;
    Ok(SharedLink::new(memory, false, socket))
}

/// Takes the `expected` calls, which are all waiting already. Anyone else is dropped unheard.
/// Returns the reason for those that are left in `expected`.
fn answer(
    listener: &OwnedFd,
    expected: &mut Vec<(Rank, Secret)>,
    links: &mut Vec<(Rank, io::Result<SharedLink>)>,
) -> io::Error {
    for _ in 0..=BACKLOG {
        if expected.is_empty() {
            break;
        }
        let socket = match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => break,
            Err(error) => return error.into(),
        };
        let Some((secret, file)) = read_call(&socket) else { continue };
        if let Some(index) = expected.iter().position(|(_, known)| *known == secret) {
            let link = Mapped::new(file).map(|memory| SharedLink::new(memory, true, socket));
            links.push((expected.remove(index).0, link));
        }
    }
    io::Error::other("the peer's memory did not arrive")
}

fn read_call(socket: &OwnedFd) -> Option<(Secret, OwnedFd)> {
    let mut secret = Secret::default();
    let (_, file) = receive_with_file(socket, &mut secret).ok()?;
    Some((secret, file??))
}
