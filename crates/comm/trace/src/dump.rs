//! The dump format.
//!
//! A dump is one JSON object in UTF-8, with the fields of [`Dump`]. A field that has no value is
//! left out. Times that end in `_ns` are nanoseconds since the rank began to join its job.
//!
//! A later release may add fields, which need a default here. Any other change takes a new
//! [`VERSION`], and [`Dump::read`] goes on reading the old ones.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use burnring_core::Rank;
use serde::{Deserialize, Serialize};

/// What the field `format` of every dump says.
pub const FORMAT: &str = "burnring-trace";
/// The version that this release writes.
pub const VERSION: u64 = 1;

/// Far above any real dump, so that a checkpoint given by mistake is refused quickly.
const MAX_BYTES: u64 = 64 << 20;
const MAX_WORLD_SIZE: usize = 1 << 16;

/// One rank's recent calls. Ranks are those of the job, and times are nanoseconds since it joined.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dump {
    /// Always [`FORMAT`].
    pub format: String,
    /// The version of the format.
    pub version: u64,
    /// The same in the dumps of one job.
    pub job: String,
    /// The rank that wrote it.
    pub rank: Rank,
    /// The number of ranks in the job.
    pub world_size: usize,
    /// The number of the rank's host. Ranks with the same number share a clock.
    pub host: usize,
    /// The name of the rank's host.
    pub host_name: String,
    /// The rank's process.
    pub pid: u32,
    /// Why it was written: `requested`, or the error.
    pub reason: String,
    /// When it was taken.
    pub taken_ns: u64,
    /// The same moment on the host's clock, in microseconds since 1970.
    pub taken_unix_us: u64,
    /// The ranks that this one saw go, in that order.
    pub departures: Vec<Departure>,
    /// The groups that the rank is in, and those that its calls were on.
    pub groups: Vec<Group>,
    /// The latest 1,024 finished calls and the earliest 1,024 unfinished ones, in the order in
    /// which they were submitted.
    pub calls: Vec<Call>,
}

/// A rank that has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    /// Which.
    pub rank: Rank,
    /// False if it said goodbye, or gave up on this rank while that was stopped.
    pub lost: bool,
    /// What follows the rank's name in a sentence, such as `died`.
    pub how: String,
    /// When this rank noticed.
    pub seen_ns: u64,
}

/// A group, as one of its members knows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    /// The same on all members. The whole job's group has `0`.
    pub id: String,
    /// In the group's own order.
    pub members: Vec<Rank>,
    /// How many collectives this rank has submitted to it.
    pub collectives: u64,
    /// When this rank learnt that it had failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_ns: Option<u64>,
    /// What ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// A collective or a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The id of its group.
    pub group: String,
    /// From 1. Collectives and messages are counted apart, and only the former alike on all members.
    pub number: u64,
    /// The operation.
    pub name: String,
    /// The file and line of the caller.
    pub location: String,
    /// What this rank passed or received, once that is known. A collective has none before it
    /// begins, and one on objects never has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor: Option<Tensor>,
    /// The reduction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// The root, as the caller numbered it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<Rank>,
    /// Set for a message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    /// When the program made the call.
    pub submitted_ns: u64,
    /// When it had its turn and its input, and turned to the other ranks. A call with neither this
    /// nor an end is queued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub began_ns: Option<u64>,
    /// When it was over. A call that began and has no end is in flight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_ns: Option<u64>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// The layout of a call's tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    /// Such as `f32`.
    pub dtype: String,
    /// The first eight dimensions.
    pub shape: Vec<u64>,
    /// The size of the whole.
    pub bytes: u64,
}

/// The other ends of a send, a receive or both at once, as the caller numbered them. A wait for
/// a message from any rank has neither, and is followed by a second call for the message itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Message {
    /// The receiver of what is sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Rank>,
    /// The sender of what is received.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<Rank>,
    /// The messages of a ring have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<u64>,
}

/// The outcome of a call that failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    /// The name of its `ErrorKind`.
    pub kind: String,
    /// The first 1,024 bytes of its text.
    pub cause: String,
}

impl Dump {
    /// Reads a dump of any version up to this release's. The error follows the file's name in a
    /// sentence.
    pub fn read(path: &Path) -> Result<Self, String> {
        let unreadable = |error| format!("cannot be read: {error}");
        if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_BYTES {
            return Err(format!("is not a burnring dump: it is over {} MiB", MAX_BYTES >> 20));
        }
        let mut bytes = Vec::new();
        let file = File::open(path).map_err(unreadable)?;
        file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u64,
        }
        let damaged = |error| format!("is damaged: {error}");
        let marked = bytes.windows(FORMAT.len()).any(|window| window == FORMAT.as_bytes());
        match serde_json::from_slice::<Header>(bytes) {
            Ok(Header { format, version }) if format == FORMAT && version > VERSION => {
                Err(format!(
                    "has format version {version}, and this burnring reads up to {VERSION}: use a newer one"
                ))
            }
            Ok(Header { format, .. }) if format == FORMAT => {
                serde_json::from_slice::<Self>(bytes).map_err(damaged)?.checked()
            }
            Err(_) if bytes.trim_ascii().is_empty() => Err("is empty".to_owned()),
            Err(error) if marked && error.is_eof() => Err("is cut short: copy it again".to_owned()),
            Err(error) if marked => Err(damaged(error)),
            _ if bytes.starts_with(b"\x1f\x8b") => Err("is compressed: unpack it first".to_owned()),
            _ if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") => {
                Err("is in UTF-16, and a dump is in UTF-8".to_owned())
            }
            _ => Err("is not a burnring dump".to_owned()),
        }
    }

    fn checked(self) -> Result<Self, String> {
        let size = self.world_size;
        let members = self.groups.iter().flat_map(|group| group.members.iter().copied());
        let mut ranks = members.chain(self.departures.iter().map(|it| it.rank)).chain([self.rank]);
        let is_orphan = |call: &&Call| self.groups.iter().all(|group| group.id != call.group);
        if size > MAX_WORLD_SIZE {
            Err(format!("is damaged: no job has {size} ranks"))
        } else if let Some(rank) = ranks.find(|rank| *rank >= size) {
            Err(format!("is damaged: it names rank {rank} in a job of {size}"))
        } else if let Some(call) = self.calls.iter().find(is_orphan) {
            Err(format!("is damaged: it has a call on the unknown group {}", call.group))
        } else {
            Ok(self)
        }
    }
}
