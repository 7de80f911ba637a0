//! The four messages that open every connection. Each has a fixed size, and numbers are
//! little-endian.
//!
//! ```text
//! caller    hello      "burnring", version: u16, job: [u8; 16], from: u32, to: u32, purpose: u8
//! listener  challenge  "burnring", version: u16, status: u8, share: [u8; 33]
//! caller    proof      share: [u8; 33], Noise's first message: [u8; 48]
//! listener  verdict    "burnring", version: u16, status: u8, Noise's second message: [u8; 48]
//! ```
//!
//! The two shares give Noise its pre-shared key: see [`Exchange`]. Its prologue is all that came
//! before it, so no field can be changed and no recording fits another connection.
//! Every version starts with the same ten bytes, so that any two can tell that they differ.

use std::{fmt, io};

use burnring_core::Rank;
use snow::HandshakeState;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::cipher::Cipher;
use crate::key::{Exchange, Key, Role, SHARE};

/// The version of all that ranks say to each other. Ranks of one job must have the same.
const PROTOCOL_VERSION: u16 = 3;

const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

const MAGIC: &[u8; 8] = b"burnring";
const PREAMBLE: usize = MAGIC.len() + 2;
const HELLO: usize = PREAMBLE + 16 + 4 + 4 + 1;
const CHALLENGE: usize = PREAMBLE + 1 + SHARE;
const NOISE_MESSAGE: usize = 48;
const VERDICT: usize = PREAMBLE + 1 + NOISE_MESSAGE;

const ACCEPTED: u8 = 0;
const OTHER_VERSION: u8 = 1;
const OTHER_JOB: u8 = 2;
const WRONG_TOKEN: u8 = 3;
const OTHER_USER: u8 = 4;

/// Tells one job from another. It crosses the wire in the clear.
pub type JobId = [u8; 16];

/// Who a rank is, and what it proves that with.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The key that all ranks share.
    pub key: Key,
    /// The job.
    pub job: JobId,
    /// This rank.
    pub rank: Rank,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Purpose {
    /// Meeting the other ranks.
    Rendezvous = 0,
    /// Heartbeats, notices and the store.
    Control = 1,
    /// A link of the TCP transport.
    Data = 2,
    /// Asking to be let into a running job.
    Join = 3,
    /// Taking the place of a connection that has dropped.
    Resume = 4,
}

/// What a caller says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The caller's rank.
    pub from: Rank,
    /// What the connection is for.
    pub purpose: Purpose,
}

/// Why a handshake failed. The text is about the other end.
#[derive(Debug)]
pub(crate) enum Failure {
    Io(io::Error),
    Stranger,
    Version(u16),
    OtherJob,
    WrongToken,
    OtherUser,
    /// The kernel does not tell whose the other end is, and the user's own token cannot be read.
    UnknownUser(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                f.write_str("it closed the connection")
            }
            Self::Io(error) => error.fmt(f),
            Self::Stranger => f.write_str("it is not a burnring process"),
            Self::Version(theirs) => write!(
                f,
                "it speaks protocol version {theirs} and this rank version {PROTOCOL_VERSION}; \
                 build every rank with the same release of burnring"
            ),
            Self::OtherJob => f.write_str("it belongs to another job"),
            Self::WrongToken => {
                f.write_str("it has a different token; give every rank the same BURNRING_TOKEN")
            }
            Self::OtherUser => f.write_str(
                "it belongs to another user; give each job its own MASTER_PORT, or if the users \
                 are to share this job, give every rank the same BURNRING_TOKEN",
            ),
            Self::UnknownUser(error) => write!(
                f,
                "this system does not tell its user, and ~/.burnring-token cannot be used ({error}); \
                 give every rank the same BURNRING_TOKEN"
            ),
        }
    }
}

impl From<snow::Error> for Failure {
    fn from(error: snow::Error) -> Self {
        match error {
            snow::Error::Decrypt => Self::WrongToken,
            error => Self::Io(io::Error::other(error)),
        }
    }
}

/// The first two messages.
pub(crate) struct Transcript {
    hello: [u8; HELLO],
    challenge: [u8; CHALLENGE],
}

impl Transcript {
    /// The caller's first half. The listener has accepted nothing yet, so it is safe to abandon.
    pub(crate) async fn greet(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        me: &Credentials,
        to: Rank,
        purpose: Purpose,
    ) -> Result<Self, Failure> {
        let hello = encode_hello(&me.job, Call { from: me.rank, purpose }, to);
        stream.write_all(&hello).await?;
        let challenge = read_message(stream).await?;
        decode_reply(&challenge)?;
        Ok(Self { hello, challenge })
    }

    /// The caller's second half.
    pub(crate) async fn prove(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        key: &Key,
    ) -> Result<Cipher, Failure> {
        let exchange = key.exchange(Role::Caller)?;
        let (share, mut first) = (exchange.share, [0; NOISE_MESSAGE]);
        let psk = exchange.finish(decode_reply(&self.challenge)?).ok_or(Failure::Stranger)?;
        let mut noise = self.noise(Role::Caller, &share, &psk)?;
        noise.write_message(&[], &mut first)?;
        stream.write_all(&[&share[..], &first].concat()).await?;
        let verdict: [u8; VERDICT] = read_message(stream).await?;
        noise.read_message(decode_reply(&verdict)?, &mut [])?;
        Ok(Cipher::new(noise)?)
    }

    /// The listener's first half. `key` is for the second, or says why this caller gets none.
    pub(crate) async fn challenge(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        me: &Credentials,
        key: Result<Key, Failure>,
    ) -> Result<(Self, Call, Exchange), Failure> {
        let heard = read_message(stream).await;
        match heard.and_then(|hello| Ok((hello, decode_hello(&hello, me)?, key?))) {
            Ok((hello, call, key)) => {
                let exchange = key.exchange(Role::Listener)?;
                let challenge = encode(&[&[ACCEPTED], &exchange.share]);
                stream.write_all(&challenge).await?;
                Ok((Self { hello, challenge }, call, exchange))
            }
            Err(failure) => Err(refuse::<CHALLENGE>(stream, failure).await),
        }
    }

    /// The listener's second half.
    pub(crate) async fn judge(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        exchange: Exchange,
    ) -> Result<Cipher, Failure> {
        let mut proof = [0; SHARE + NOISE_MESSAGE];
        stream.read_exact(&mut proof).await?;
        let (share, first) = proof.split_at(SHARE);
        let psk = exchange.finish(share).ok_or(Failure::Stranger)?;
        let mut noise = self.noise(Role::Listener, share, &psk)?;
        if let Err(error) = noise.read_message(first, &mut []) {
            return Err(refuse::<VERDICT>(stream, error.into()).await);
        }
        let mut second = [0; NOISE_MESSAGE];
        noise.write_message(&[], &mut second)?;
        stream.write_all(&encode::<VERDICT>(&[&[ACCEPTED], &second])).await?;
        Ok(Cipher::new(noise)?)
    }

    fn noise(
        &self,
        role: Role,
        callers_share: &[u8],
        psk: &[u8; 32],
    ) -> Result<HandshakeState, snow::Error> {
        let prologue = [&self.hello[..], &self.challenge, callers_share].concat();
        let builder = snow::Builder::new(NOISE.parse()?).prologue(&prologue)?.psk(0, psk)?;
        match role {
            Role::Caller => builder.build_initiator(),
            Role::Listener => builder.build_responder(),
        }
    }
}

/// Tells a burnring process why it is turned away, in place of a reply of `SIZE` bytes. Anything
/// else is told nothing.
async fn refuse<const SIZE: usize>(
    stream: &mut (impl AsyncWrite + Unpin),
    failure: Failure,
) -> Failure {
    let status = match failure {
        Failure::Version(_) => OTHER_VERSION,
        Failure::OtherJob => OTHER_JOB,
        Failure::WrongToken | Failure::UnknownUser(_) => WRONG_TOKEN,
        Failure::OtherUser => OTHER_USER,
        Failure::Io(_) | Failure::Stranger => return failure,
    };
    let _ = stream.write_all(&encode::<SIZE>(&[&[status], &[0; SIZE][PREAMBLE + 1..]])).await;
    failure
}

/// Reads exactly one message, and gives up at the first byte that shows it to be something else.
async fn read_message<const SIZE: usize>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<[u8; SIZE], Failure> {
    let mut message = [0; SIZE];
    let mut filled = 0;
    while filled < SIZE {
        match stream.read(&mut message[filled..]).await? {
            0 => return Err(Failure::Io(io::ErrorKind::UnexpectedEof.into())),
            count => filled += count,
        }
        check_preamble(&message[..filled])?;
    }
    Ok(message)
}

fn check_preamble(start: &[u8]) -> Result<(), Failure> {
    if start.iter().zip(MAGIC).any(|(byte, expected)| byte != expected) {
        return Err(Failure::Stranger);
    }
    match start.get(MAGIC.len()..PREAMBLE).map(|bytes| u16::from_le_bytes([bytes[0], bytes[1]])) {
        Some(version) if version != PROTOCOL_VERSION => Err(Failure::Version(version)),
        _ => Ok(()),
    }
}

fn encode<const SIZE: usize>(fields: &[&[u8]]) -> [u8; SIZE] {
    let message = [MAGIC, &PROTOCOL_VERSION.to_le_bytes()[..], &fields.concat()].concat();
    message.try_into().expect("the fields fill the message")
}

fn encode_hello(job: &JobId, call: Call, to: Rank) -> [u8; HELLO] {
    let [from, to] = [call.from, to].map(|rank| (rank as u32).to_le_bytes());
    encode(&[job, &from, &to, &[call.purpose as u8]])
}

fn decode_hello(hello: &[u8; HELLO], me: &Credentials) -> Result<Call, Failure> {
    let (job, rest) = hello[PREAMBLE..].split_at(size_of::<JobId>());
    let [from, to] = [0, 1].map(|index| u32::from_le_bytes(rest.as_chunks().0[index]) as Rank);
    let purpose =
        [Purpose::Rendezvous, Purpose::Control, Purpose::Data, Purpose::Join, Purpose::Resume]
            .into_iter()
            .find(|purpose| *purpose as u8 == rest[8])
            .ok_or(Failure::Stranger)?;
    if job == me.job && to == me.rank { Ok(Call { from, purpose }) } else { Err(Failure::OtherJob) }
}

fn decode_reply(reply: &[u8]) -> Result<&[u8], Failure> {
    match reply[PREAMBLE] {
        ACCEPTED => Ok(&reply[PREAMBLE + 1..]),
        OTHER_JOB => Err(Failure::OtherJob),
        WRONG_TOKEN => Err(Failure::WrongToken),
        OTHER_USER => Err(Failure::OtherUser),
        _ => Err(Failure::Stranger),
    }
}

pub(crate) mod fuzz {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    /// Plays `bytes` to a listener, which must not accept them: no recording fits a fresh share.
    pub fn hello(bytes: &[u8]) {
        let (mut me, mut stream) = (credentials(), tokio::io::join(bytes, tokio::io::sink()));
        // The job that the bytes name, or nearly all inputs would end at that check.
        me.job = bytes.get(PREAMBLE..).and_then(<[u8]>::first_chunk).copied().unwrap_or(me.job);
        assert_refused(async {
            let (transcript, _, exchange) =
                Transcript::challenge(&mut stream, &me, Ok(me.key.clone())).await?;
            transcript.judge(&mut stream, exchange).await.map(drop)
        });
    }

    /// Plays `bytes` to a caller, which must not accept them.
    pub fn reply(bytes: &[u8]) {
        let (me, mut stream) = (credentials(), tokio::io::join(bytes, tokio::io::sink()));
        assert_refused(async {
            let transcript = Transcript::greet(&mut stream, &me, 0, Purpose::Data).await?;
            transcript.prove(&mut stream, &me.key).await.map(drop)
        });
    }

    fn credentials() -> Credentials {
        Credentials { key: Key::new("token"), job: [7; 16], rank: 0 }
    }

    fn assert_refused(handshake: impl Future<Output = Result<(), Failure>>) {
        let outcome = pin!(handshake).poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(outcome, Poll::Ready(Err(_))), "{outcome:?}");
    }
}
