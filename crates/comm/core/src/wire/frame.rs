use std::io;

/// The most bytes that follow one header.
pub(super) const MAX_FRAME_LEN: usize = 1 << 20;

pub(super) const HEADER_LEN: usize = 32;

/// The frames of one operation in one direction of a link. They keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub(super) group: u64,
    /// A collective's number in its group, or a message's tag.
    pub(super) tag: u64,
    pub(super) kind: Kind,
    /// Whether these are the receipts that come back for the stream, and not its data.
    pub(super) receipts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Collective,
    Envelope,
    MessageBody,
    Credit,
}

impl Stream {
    /// The reports of credit, which belong to a link and to no operation.
    pub(super) const CREDIT: Self = Self { group: 0, tag: 0, kind: Kind::Credit, receipts: false };

    /// The stream of a group's collective number `sequence`.
    pub fn collective(group: u64, sequence: u64) -> Self {
        Self { group, tag: sequence, kind: Kind::Collective, receipts: false }
    }

    pub(super) fn receipts(self) -> Self {
        Self { receipts: true, ..self }
    }
}

/// On the wire, in little-endian order: group (8 bytes), tag (8), stamp (8), length (4), kind (1),
/// flags (1) and two zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) stream: Stream,
    /// A collective's fingerprint, the length of the label in an envelope, or the credit.
    pub(super) stamp: u64,
    pub(super) len: usize,
    /// The sender knows that the ranks do not all make the same call with sound inputs. In the
    /// receipt for an envelope: its payload is not wanted.
    pub(super) dissent: bool,
    pub(super) wants_receipt: bool,
    /// Another frame of the same message of a handshake follows.
    pub(super) is_continued: bool,
}

impl Header {
    pub(super) fn new(stream: Stream, stamp: u64, len: usize) -> Self {
        Self { stream, stamp, len, dissent: false, wants_receipt: false, is_continued: false }
    }

    #[inline]
    pub(super) fn encode(&self) -> [u8; HEADER_LEN] {
        debug_assert!(self.len <= MAX_FRAME_LEN);
        let Stream { group, tag, kind, receipts } = self.stream;
        let flags = u64::from(receipts)
            | u64::from(self.dissent) << 1
            | u64::from(self.wants_receipt) << 2
            | u64::from(self.is_continued) << 3;
        let last = self.len as u64 | (kind as u64) << 32 | flags << 40;
        bytemuck::cast([group, tag, self.stamp, last].map(u64::to_le))
    }

    #[inline(always)]
    pub(super) fn decode(bytes: &[u8; HEADER_LEN]) -> io::Result<Self> {
        let (words, _) = bytes.as_chunks::<8>();
        let [group, tag, stamp] = [0, 1, 2].map(|index| u64::from_le_bytes(words[index]));
        let [len @ .., kind, flags @ 0..16, 0, 0] = words[3] else {
            return Err(violation("a frame with unknown flags"));
        };
        let kind = match kind {
            0 => Kind::Collective,
            1 => Kind::Envelope,
            2 => Kind::MessageBody,
            3 => Kind::Credit,
            _ => return Err(violation("a frame of an unknown kind")),
        };
        let len = u32::from_le_bytes(len) as usize;
        let stream = Stream { group, tag, kind, receipts: flags & 1 != 0 };
        if len > if stream.receipts { 0 } else { MAX_FRAME_LEN } {
            return Err(violation(format_args!("a frame of {len} bytes, which is over the limit")));
        }
        let [dissent, wants_receipt, is_continued] = [2, 4, 8].map(|flag| flags & flag != 0);
        Ok(Self { stream, stamp, len, dissent, wants_receipt, is_continued })
    }
}

/// The error for a peer that sent `what`.
#[cold]
pub(super) fn violation(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}"))
}
