//! Messages on rendezvous and control connections: a little-endian `u32` length, then postcard.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for the largest store entry, and for the addresses of the largest job.
pub(crate) const MAX_FRAME_BYTES: usize = (1 << 20) + 4096;

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a message can be encoded");
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

/// Returns once the kernel has all of `frame`.
pub(crate) async fn write(stream: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    stream.write_all(frame).await?;
    stream.flush().await
}

/// Reads one frame's body. Memory grows with the bytes that arrive, not with the length claimed.
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await? as usize;
    if length > MAX_FRAME_BYTES {
        let message = format!("a frame of {length} bytes, over the limit of {MAX_FRAME_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let mut body = Vec::with_capacity(length.min(4096));
    stream.take(length as u64).read_to_end(&mut body).await?;
    if body.len() == length { Ok(body) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(body: &'a [u8]) -> io::Result<T> {
    match postcard::take_from_bytes(body) {
        Ok((message, [])) => Ok(message),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a frame that cannot be decoded")),
    }
}

/// The bodies of the whole frames at the start of `bytes`, as [`read`] finds them.
pub(crate) fn split(mut bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    use std::task::{Context, Poll, Waker};
    std::iter::from_fn(move || {
        match std::pin::pin!(read(&mut bytes)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(body) => body.ok(),
            Poll::Pending => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        for (length, expected) in [
            (MAX_FRAME_BYTES, io::ErrorKind::UnexpectedEof),
            (MAX_FRAME_BYTES + 1, io::ErrorKind::InvalidData),
        ] {
            let header = (length as u32).to_le_bytes();
            assert_eq!(read(&mut &header[..]).await.unwrap_err().kind(), expected);
        }
    }
}
