//! One Unix socket for each pair of ranks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use burnring::extend::Bootstrap;
use burnring::{CommError, CommResult, ErrorKind, Rank};

/// Connects to `peers`, which are on this host and make the same call. The higher rank of a pair calls
/// the lower. A rank waits only on the store, which has a deadline and names a peer that is lost.
///
/// The caller must set whether each socket blocks.
pub fn connect(job: &dyn Bootstrap, peers: &[Rank]) -> CommResult<HashMap<Rank, UnixStream>> {
    let (rank, store) = (job.rank(), job.store());
    let (lower, higher): (Vec<Rank>, Vec<Rank>) = peers.iter().partition(|&&peer| peer < rank);
    let password = |from: Rank, to: Rank| job.secret(&format!("version 1: {from} calls {to}"));

    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().permissions(private).tempdir().map_err(failed)?;
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).map_err(failed)?;
    store.set(&format!("path of {rank}"), path.as_os_str().as_bytes())?;

    let mut sockets = HashMap::new();
    for peer in lower {
        let path = store.get_from(peer, &format!("path of {peer}"))?;
        let mut socket = UnixStream::connect(OsStr::from_bytes(&path)).map_err(failed)?;
        socket.write_all(&password(rank, peer)).map_err(failed)?;
        sockets.insert(peer, socket);
    }
    store.set(&format!("{rank} has called"), [])?;

    let mut expected = HashMap::new();
    for peer in higher {
        store.get_from(peer, &format!("{peer} has called"))?;
        expected.insert(password(peer, rank), peer);
    }
    // Every call and its password are queued by now, so whoever would make us wait is a stranger.
    listener.set_nonblocking(true).map_err(failed)?;
    while !expected.is_empty() {
        let (mut socket, _) = listener.accept().map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        let mut heard = [0; 32];
        if socket.read_exact(&mut heard).is_ok()
            && let Some(peer) = expected.remove(&heard)
        {
            sockets.insert(peer, socket);
        }
    }
    Ok(sockets)
}

/// The error for a socket that cannot be set up. The group adds who was connecting.
pub fn failed(error: io::Error) -> CommError {
    CommError::new(ErrorKind::Startup, format!("cannot set up a Unix socket: {error}"))
}
