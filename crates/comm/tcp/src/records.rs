//! Cuts a stream into records, and encrypts them.
//!
//! A record is a little-endian `u16` length and that many bytes. Each of the two is a message of
//! Noise, so a length that was changed is an error at once, and no wait for bytes that never come.

use std::io;
use std::ops::Range;

use burnring_core::wire::Altered;

use crate::cipher::{Cipher, MAX_MESSAGE, TAG};
use crate::socket::SMALL_READ;

const LENGTH: usize = size_of::<u16>();

/// The most that a record holds. It is whole cache lines, so that few records split an element.
pub(crate) const MAX_RECORD: usize = MAX_MESSAGE / 64 * 64;

/// Both directions of one stream. Its buffers grow only as far as they are needed.
pub(crate) struct Records {
    /// With none, records travel in the clear.
    cipher: Option<Cipher>,
    sealed: Vec<u8>,
    input: Vec<u8>,
    unread: Range<usize>,
    /// How long `input` may get for the sake of fewer reads.
    input_limit: usize,
    /// The length of the next record, once that has been read.
    next_len: Option<usize>,
    is_altered: bool,
}

impl Records {
    pub(crate) fn new(cipher: Option<Cipher>, input_limit: usize) -> Self {
        let (sealed, input, unread, next_len, is_altered) = Default::default();
        Self { cipher, sealed, input, unread, input_limit, next_len, is_altered }
    }

    /// Gives `sink` the record of up to [`MAX_RECORD`] `bytes`.
    pub(crate) fn seal(&mut self, bytes: &[u8], sink: impl FnOnce([&[u8]; 2])) -> io::Result<()> {
        let length = (bytes.len() as u16).to_le_bytes();
        let Some(cipher) = &mut self.cipher else {
            sink([&length, bytes]);
            return Ok(());
        };
        let (mut head, body) = ([0; LENGTH + TAG], at_least(&mut self.sealed, bytes.len() + TAG));
        cipher.seal(&length, &mut head)?;
        cipher.seal(bytes, body)?;
        sink([&head, body]);
        Ok(())
    }

    /// Reads from `source` until the next record is whole, and returns its length.
    pub(crate) fn next(
        &mut self,
        mut source: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.check()?;
        loop {
            while self.unread.len() < self.needed() {
                self.make_room();
                self.unread.end += source(&mut self.input[self.unread.end..])?;
            }
            if let Some(len) = self.next_len {
                return Ok(len);
            }
            let mut length = [0; LENGTH];
            self.open(&mut length)?;
            self.next_len = Some(u16::from_le_bytes(length).into()).filter(|len| *len > 0);
        }
    }

    /// Takes the record that [`next`](Self::next) has found. `into` has its length.
    pub(crate) fn open(&mut self, into: &mut [u8]) -> io::Result<()> {
        let message = &self.input[self.unread.clone()][..self.needed()];
        (self.unread.start, self.next_len) = (self.unread.start + message.len(), None);
        match &mut self.cipher {
            Some(cipher) => self.is_altered |= cipher.open(message, into).is_err(),
            None => into.copy_from_slice(message),
        }
        self.check()
    }

    /// Fails for good once a record has not been what was sent.
    pub(crate) fn check(&self) -> io::Result<()> {
        if self.is_altered { Err(Altered.into()) } else { Ok(()) }
    }

    /// Whether [`next`](Self::next) would get further without reading.
    pub(crate) fn has_input(&self) -> bool {
        self.is_altered || self.unread.len() >= self.needed()
    }

    fn needed(&self) -> usize {
        self.next_len.unwrap_or(LENGTH) + if self.cipher.is_some() { TAG } else { 0 }
    }

    fn make_room(&mut self) {
        let needed = self.needed();
        if self.unread.is_empty() || self.unread.start + needed > self.input.len() {
            self.input.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            at_least(
                &mut self.input,
                (4 * needed).min(self.input_limit).max(needed).max(SMALL_READ),
            );
        }
    }
}

/// The first `len` bytes of `buffer`, which grows if it must.
pub(crate) fn at_least(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    &mut buffer[..len]
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::handshake::{Credentials, Purpose, Transcript};
    use crate::key::Key;

    /// The two ends of a connection, after a real handshake.
    async fn ends() -> (Records, Records) {
        let me = Credentials { key: Key::random().unwrap(), job: [7; 16], rank: 0 };
        let (mut near, mut far) = tokio::io::duplex(256);
        let calling = async {
            let transcript = Transcript::greet(&mut near, &me, 0, Purpose::Data).await.unwrap();
            transcript.prove(&mut near, &me.key).await.unwrap()
        };
        let listening = async {
            let challenged = Transcript::challenge(&mut far, &me, Ok(me.key.clone())).await;
            let (transcript, _, exchange) = challenged.unwrap();
            transcript.judge(&mut far, exchange).await.unwrap()
        };
        let (caller, listener) = tokio::join!(calling, listening);
        (Records::new(Some(caller), 0), Records::new(Some(listener), 0))
    }

    fn seal(records: &mut Records, bytes: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        records.seal(bytes, |parts| wire = parts.concat()).unwrap();
        wire
    }

    /// Reads one record, at most `step` bytes at a time.
    fn open(records: &mut Records, wire: &mut &[u8], step: usize) -> io::Result<Vec<u8>> {
        let len = records.next(|into| match wire.take(step as u64).read(into)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok(count),
        })?;
        let mut bytes = vec![0; len];
        records.open(&mut bytes).map(|()| bytes)
    }

    #[tokio::test]
    async fn records_of_any_length_arrive_in_any_pieces_across_changes_of_key() {
        let messages = [1, 2, 4078, 4096, MAX_RECORD, 7, MAX_RECORD, 5000, 3]
            .map(|len| Vec::from_iter((0..len).map(|at| (at * 31 + len) as u8)));
        for step in [1, 17, 4096, usize::MAX] {
            let plain = (Records::new(None, 0), Records::new(None, 1 << 20));
            for (mut sender, mut receiver) in [ends().await, plain] {
                let wire = messages.each_ref().map(|message| seal(&mut sender, message)).concat();
                let mut wire = &wire[..];
                for message in &messages {
                    assert!(open(&mut receiver, &mut wire, step).unwrap() == *message);
                }
                assert!(wire.is_empty() && !receiver.has_input());
            }
        }
    }

    #[tokio::test]
    async fn a_change_to_any_byte_is_an_error_without_more_input() {
        for at in 0..LENGTH + 5 + 2 * TAG {
            let (mut sender, mut receiver) = ends().await;
            let mut wire = seal(&mut sender, b"hello");
            wire[at] ^= 0x40;
            for wire in [wire, seal(&mut sender, b"again")] {
                let error = open(&mut receiver, &mut &wire[..], usize::MAX).unwrap_err();
                assert!(Altered::is(&error), "{error} at byte {at}");
            }
        }
    }

    #[tokio::test]
    async fn a_record_cannot_be_repeated_or_sent_back() {
        let (mut sender, mut receiver) = ends().await;
        let wire = seal(&mut sender, b"hello");
        assert_eq!(open(&mut receiver, &mut &wire[..], 99).unwrap(), b"hello");
        for end in [&mut receiver, &mut sender] {
            assert!(Altered::is(&open(end, &mut &wire[..], 99).unwrap_err()));
        }
    }
}
