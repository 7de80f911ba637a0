//! One client's WebSocket: its handshake, and its two halves.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use socket2::{SockRef, TcpKeepalive};
use tungstenite::error::CapacityError;
use tungstenite::handshake::server::{ErrorResponse, Request as Upgrade, Response};
use tungstenite::http::{StatusCode, header};
use tungstenite::protocol::{Role, WebSocketConfig};
use tungstenite::{Message, WebSocket};

use super::Host;
use crate::options::MAX_TOKEN_BYTES;
use crate::protocol::{Answer, MAX_FRAME_BYTES, Refusal, Reply, Request, RequestId, VERSION};

const HANDSHAKE_SILENCE: Duration = Duration::from_secs(10);

/// The library zeroes this much for each read, and most frames are short.
const READ_BYTES: usize = 32 << 10;

/// Shakes hands, and returns the position of the device that the client may use. It has yet to be
/// welcomed. Anyone else gets the refusal that Burn's client understands, or nothing.
pub(super) fn admit(stream: TcpStream, host: &Host) -> Option<(usize, Requests, Replies)> {
    stream.set_nodelay(true).ok()?;
    stream.set_read_timeout(Some(HANDSHAKE_SILENCE)).ok()?;
    // The tensors of a client whose host has vanished are freed in the end.
    SockRef::from(&stream)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(HANDSHAKE_SILENCE))
        .ok()?;
    let config = WebSocketConfig::default().read_buffer_size(READ_BYTES);
    let replies = WebSocket::from_raw_socket(stream.try_clone().ok()?, Role::Server, Some(config));
    let replies = Replies(Arc::new(Mutex::new(replies)));
    let mut requests =
        Requests(tungstenite::accept_hdr_with_config(stream, route, Some(config)).ok()?);

    requests.limit(2 * MAX_TOKEN_BYTES);
    match judge(requests.next().ok().flatten().as_deref(), host) {
        Ok(position) => {
            requests.limit(MAX_FRAME_BYTES);
            requests.0.get_ref().set_read_timeout(None).ok()?;
            Some((position, requests, replies))
        }
        Err(refusal) => {
            replies.send(0, Answer::InitRefused(refusal));
            None
        }
    }
}

fn route(request: &Upgrade, response: Response) -> Result<Response, ErrorResponse> {
    // Any page in a browser can call loopback, and says where it came from.
    if request.uri().path() == "/session" && !request.headers().contains_key(header::ORIGIN) {
        return Ok(response);
    }
    let mut refusal = ErrorResponse::new(None);
    *refusal.status_mut() = StatusCode::FORBIDDEN;
    Err(refusal)
}

fn judge(first: Option<&[Request]>, host: &Host) -> Result<usize, Refusal> {
    let hello = match first {
        Some([Request::Init(hello)]) if hello.version == VERSION => hello,
        _ => return Err(Refusal::IncompatibleProtocol { server_version: VERSION }),
    };
    // Comparing digests takes a time that tells nothing of the token.
    if host
        .token
        .as_ref()
        .is_some_and(|token| Sha256::digest(token) != Sha256::digest(&hello.token))
    {
        return Err(Refusal::Unauthorized);
    }
    let position = Some(hello.device as usize).filter(|&position| position < host.device_count);
    position.ok_or(Refusal::NoSuchDevice { device_count: host.device_count as u32 })
}

pub(crate) struct Requests(WebSocket<TcpStream>);

impl Requests {
    /// The next batch, or `None` when the connection has ended.
    pub(crate) fn next(&mut self) -> Result<Option<Vec<Request>>, String> {
        loop {
            return match self.0.read() {
                Ok(Message::Binary(frame)) => rmp_serde::from_slice(&frame)
                    .map(Some)
                    .map_err(|error| format!("its message is not in Burn's protocol: {error}")),
                Err(tungstenite::Error::Capacity(CapacityError::MessageTooLong {
                    size, ..
                })) => Err(format!("it sent {size} bytes at once, and the limit is 1 GiB")),
                Ok(Message::Close(_)) | Err(_) => Ok(None),
                Ok(_) => continue,
            };
        }
    }

    fn limit(&mut self, bytes: usize) {
        self.0.set_config(|config| {
            (config.max_frame_size, config.max_message_size) = (Some(bytes), Some(bytes));
        });
    }
}

#[derive(Clone)]
pub(crate) struct Replies(Arc<Mutex<WebSocket<TcpStream>>>);

impl Replies {
    /// If the client has gone, the other half finds that out.
    pub(crate) fn send(&self, id: RequestId, answer: Answer) {
        let frame = rmp_serde::to_vec(&Reply(answer, id)).expect("every answer can be encoded");
        let _ = self.0.lock().send(Message::binary(frame));
    }

    /// Whether the client has gone, which shows on a second call even while its requests lie unread.
    pub(crate) fn has_ended(&self) -> bool {
        self.0.try_lock().is_some_and(|mut it| it.send(Message::Ping(Default::default())).is_err())
    }
}
