use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Address;
use crate::handshake::{Credentials, Failure, Purpose, Transcript};
use crate::same_user::key_for;
use crate::secured::Secured;

/// How long one of a name's addresses may stay silent before the next is tried.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// How long [`dial`] keeps trying.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// The time allowed in all.
    pub timeout: Duration,
    /// Whether the peer is known to listen already, so that a refusal is final.
    pub peer_is_up: bool,
}

/// Connects to rank `to` at `address`, and passes the handshake.
///
/// A different token, user or protocol version ends the attempt at once. The error names both ranks
/// and the address.
pub async fn dial(
    me: &Credentials,
    to: Rank,
    address: &Address,
    purpose: Purpose,
    patience: Patience,
) -> CommResult<Secured> {
    let start = Instant::now();
    let mut cause = Failure::Io(io::ErrorKind::TimedOut.into());
    let attempts = async {
        loop {
            match call(me, to, address, purpose).await {
                Ok(stream) => return Some(stream),
                Err(failure) => cause = failure,
            }
            if is_final(&cause, patience.peer_is_up) {
                return None;
            }
            // Tight at first, since a peer that is starting is usually milliseconds away.
            let pause = start.elapsed() / 20;
            sleep(pause.clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
        }
    };
    let waited = match timeout_at(start + patience.timeout, attempts).await {
        Ok(Some(stream)) => return Ok(stream),
        Ok(None) => String::new(),
        Err(_) => format!(" within {:?}", patience.timeout),
    };
    let from = me.rank;
    let mut message =
        format!("rank {from} could not connect to rank {to} at {address}{waited}: {cause}");
    if !is_final(&cause, false) {
        message += &format!("; check that rank {to} is running and can be reached there");
        if purpose == Purpose::Rendezvous {
            message += ", on the interface that any BURNRING_IFNAME names";
            message += &format!(", and that no other process has claimed rank {from}");
        }
    }
    Err(CommError::new(ErrorKind::Startup, message).about([to]))
}

/// Why [`dial_once`] did not connect. Each text is about the other end.
#[derive(Debug)]
pub enum Miss {
    /// It has another token, user or protocol version, so calling again is of no use.
    Incompatible(String),
    /// Nothing listens there, or something else does.
    Absent(String),
    /// It did not see the handshake through.
    Silent(String),
}

/// One attempt of [`dial`], of at most `limit`, for a caller that decides by itself when to stop.
pub async fn dial_once(
    me: &Credentials,
    to: Rank,
    address: &Address,
    purpose: Purpose,
    limit: Duration,
) -> Result<Secured, Miss> {
    let outcome = timeout(limit, call(me, to, address, purpose)).await;
    outcome.unwrap_or_else(|elapsed| Err(Failure::Io(elapsed.into()))).map_err(|failure| {
        match (is_final(&failure, false), is_final(&failure, true)) {
            (true, _) => Miss::Incompatible(failure.to_string()),
            (_, true) => Miss::Absent(failure.to_string()),
            _ => Miss::Silent(failure.to_string()),
        }
    })
}

fn is_final(failure: &Failure, peer_is_up: bool) -> bool {
    use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    match failure {
        Failure::WrongToken | Failure::Version(_) => true,
        Failure::OtherUser | Failure::UnknownUser(_) => true,
        // An earlier job may still hold the port.
        Failure::OtherJob | Failure::Stranger => peer_is_up,
        Failure::Io(error) => {
            peer_is_up
                && matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
        }
    }
}

/// One attempt at each of the host's addresses.
pub(crate) async fn call(
    me: &Credentials,
    to: Rank,
    address: &Address,
    purpose: Purpose,
) -> Result<Secured, Failure> {
    try_each(address, |address| async move {
        let (mut stream, transcript) = greet(me, to, address, purpose).await?;
        // Not before the greeting: a connection has no owner until it is accepted.
        let key = key_for(&stream, stream.peer_addr()?, &me.key)?;
        let cipher = transcript.prove(&mut stream, &key).await?;
        Ok(Secured { stream, cipher })
    })
    .await
}

/// Finds out whether rank `to` still listens, and hangs up.
pub(crate) async fn probe(me: &Credentials, to: Rank, address: &Address) -> Result<(), Failure> {
    try_each(address, |address| greet(me, to, address, Purpose::Resume)).await.map(drop)
}

/// Of several failures, returns the one that says most about the peer.
async fn try_each<T, F: Future<Output = Result<T, Failure>>>(
    address: &Address,
    attempt: impl Fn(SocketAddr) -> F,
) -> Result<T, Failure> {
    let mut failures = Vec::new();
    for address in address.resolve().await? {
        match attempt(address).await {
            Ok(value) => return Ok(value),
            Err(failure) => failures.push(failure),
        }
    }
    let telling = |it: &Failure| (is_final(it, false), !is_final(it, true));
    let failure = failures.into_iter().max_by_key(telling);
    Err(failure.unwrap_or_else(|| io::Error::other("the name has no address").into()))
}

async fn greet(
    me: &Credentials,
    to: Rank,
    address: SocketAddr,
    purpose: Purpose,
) -> Result<(TcpStream, Transcript), Failure> {
    let greeting = async {
        let mut stream = connect(address).await?;
        let transcript = Transcript::greet(&mut stream, me, to, purpose).await?;
        Ok((stream, transcript))
    };
    timeout(GREETING_TIMEOUT, greeting).await.map_err(io::Error::from)?
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // The system may give this socket the very port that a rank is about to listen on.
    socket.set_reuseaddr(cfg!(unix))?;
    let stream = socket.connect(address).await?;
    if stream.local_addr()? == address {
        // It did, and TCP connected the socket to itself.
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}
