use std::fmt;

use burn_std::TensorData;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Bulk, Message, VERSION};
use crate::TensorError;

/// Messages that are sent together, and the tensors that travel beside them.
#[derive(Debug, Default)]
pub struct Batch {
    /// The messages. Empty, or a version first.
    stream: Vec<u8>,
    messages: usize,
    tensors: Vec<TensorData>,
    tensor_bytes: usize,
}

impl Batch {
    /// Adds a message.
    pub fn push(&mut self, message: &Message) {
        if self.stream.is_empty() {
            append(&VERSION, &mut self.stream);
        }
        append(message, &mut self.stream);
        self.messages += 1;
    }

    /// Adds the message that `describe` makes for `value`, whose data goes beside the batch.
    pub fn push_with(
        &mut self,
        value: Result<TensorData, TensorError>,
        describe: impl FnOnce(Bulk) -> Message,
    ) {
        let bulk = value.map_or_else(Bulk::Errored, |data| {
            self.tensor_bytes += data.bytes().len();
            self.tensors.push(data);
            Bulk::Beside
        });
        self.push(&describe(bulk));
    }

    /// The number of messages.
    pub fn messages(&self) -> usize {
        self.messages
    }

    /// The size of the tensors beside it.
    pub fn tensor_bytes(&self) -> usize {
        self.tensor_bytes
    }

    /// Returns the encoded messages, and the tensors in the order of their messages.
    pub fn into_parts(self) -> (Vec<u8>, Vec<TensorData>) {
        (self.stream, self.tensors)
    }
}

/// Reads the messages of a batch one at a time. The first error is the last item.
///
/// No length in `stream` is trusted: what is allocated is in proportion to `stream` itself.
pub fn decode(stream: &[u8]) -> impl Iterator<Item = Result<Message, DecodeError>> {
    let mut rest = if stream.is_empty() { None } else { Some(after_version(stream)) };
    std::iter::from_fn(move || match rest.take()? {
        Ok([]) => None,
        Ok(bytes) => Some(postcard::take_from_bytes(bytes).map_err(DecodeError::Malformed).map(
            |(message, after)| {
                rest = Some(Ok(after));
                message
            },
        )),
        Err(error) => Some(Err(error)),
    })
}

/// Encodes a value of a handshake behind the stream's version.
pub fn encode_one(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(&(VERSION, value), &mut bytes);
    bytes
}

/// Reads what [`encode_one`] wrote.
pub fn decode_one<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    postcard::from_bytes(after_version(bytes)?).map_err(DecodeError::Malformed)
}

fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_io(value, bytes).expect("messages have no part that postcard cannot encode");
}

fn after_version(bytes: &[u8]) -> Result<&[u8], DecodeError> {
    match postcard::take_from_bytes(bytes).map_err(DecodeError::Malformed)? {
        (VERSION, rest) => Ok(rest),
        (other, _) => Err(DecodeError::Version(other)),
    }
}

/// Why bytes are not a stream that this build can read.
#[derive(Debug)]
pub enum DecodeError {
    /// They have this other version.
    Version(u32),
    /// They are cut short, or not messages at all.
    Malformed(postcard::Error),
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(other) => write!(
                f,
                "its commands have version {other}, and this build's have version {VERSION}; \
                 run one build on all ranks"
            ),
            Self::Malformed(error) => write!(f, "its commands are unreadable: {error}"),
        }
    }
}

impl std::error::Error for DecodeError {}

#[cfg(test)]
mod tests {
    use burn_ir::{CustomOpIr, OperationIr, TensorId, TensorIr};
    use burn_std::{DType, Shape};

    use super::*;
    use crate::commands::{Command, Team, Transfer};

    fn samples() -> Vec<Message> {
        let id = TensorId::new(300);
        let tensor = TensorIr::uninit(id, Shape::new([2, 3]), DType::BF16);
        let error = TensorError::new("gone").on_rank(2).on_device("gpu");
        let custom = CustomOpIr::new("scale", &[tensor.clone(), tensor.clone()], &[]);
        let commands = [
            Command::Operation(OperationIr::Custom(custom)),
            Command::Upload { id, bulk: Bulk::Errored(error.clone()) },
            Command::Read { tensor: tensor.clone(), ticket: id },
            Command::Transfer(Transfer::Send { tensor: tensor.clone(), to: 2, id }),
            Command::Transfer(Transfer::Receive { id, from: 1 }),
            Command::Collective { input: tensor, output: id },
            Command::Drop(id),
        ];
        let others = [
            Message::Reduce {
                outputs: vec![id],
                team: Team { devices: vec![1, 4, 5], ranks: vec![0, 2] },
                divisor: 3,
            },
            Message::DeviceLost { device: 1, error: error.clone() },
            Message::Lost { rank: 2, error },
            Message::Stop,
        ];
        let commands = commands.into_iter().map(|command| Message::Command { device: 1, command });
        commands.chain(others).collect()
    }

    fn encoded(messages: &[Message]) -> Vec<u8> {
        let mut batch = Batch::default();
        messages.iter().for_each(|message| batch.push(message));
        batch.into_parts().0
    }

    #[test]
    fn messages_survive_the_wire() {
        let decoded: Result<Vec<_>, _> = decode(&encoded(&samples())).collect();

        assert_eq!(decoded.unwrap(), samples());
        assert_eq!(decode(&encoded(&[])).count(), 0);
    }

    #[test]
    fn data_travels_beside_the_stream() {
        let (mut batch, data) = (Batch::default(), TensorData::zeros::<f32, _>([1000]));
        let deliver = |bulk| Message::Deliver { ticket: TensorId::new(5), bulk };
        batch.push_with(Ok(data.clone()), deliver);

        assert_eq!(batch.tensor_bytes(), 4000);
        assert_eq!(batch.into_parts(), (vec![1, 1, 5, 0], vec![data]));
    }

    #[test]
    fn another_version_is_refused_by_name() {
        let mut stream = encoded(&samples());
        stream[0] = 9;

        let items: Vec<_> = decode(&stream).collect();

        let [Err(error)] = &items[..] else { panic!("{items:?}") };
        assert!(
            error.to_string().contains("version 9, and this build's have version 1"),
            "{error}"
        );
        assert!(matches!(decode_one::<u8>(&[9, 0]), Err(DecodeError::Version(9))));
    }

    #[test]
    fn no_mutation_causes_a_panic_or_a_huge_allocation() {
        let (valid, mut random, mut refused) =
            (encoded(&samples()), fastrand::Rng::with_seed(17), 0);
        for _ in 0..20_000 {
            let mut stream = valid.clone();
            let at = random.usize(..stream.len());
            // Runs of 0xff make the huge numbers of variable-length integers.
            let run = std::iter::repeat_n(0xff, random.usize(..9));
            stream.splice(at..=at, run.chain([random.u8(..)]));
            refused += decode(&stream).filter(Result::is_err).count();
        }
        assert!(refused > 10_000, "only {refused} mutations were refused");
    }
}
