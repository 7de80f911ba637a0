//! TensorBoard's event files: `Event` messages of Protocol Buffers, each in a TFRecord frame.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::hex::Hex;

// The numbers of the fields, from TensorFlow's event.proto and summary.proto.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_LOG_STATUS: u8 = 1;
const STATUS_START: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE_VALUE: u8 = 2;

#[derive(Debug)]
pub(super) struct EventFile(File);

impl EventFile {
    pub(super) fn create(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        // TensorBoard reads the files in the order of their names.
        let name = format!("events.out.tfevents.{:.6}.{}", now().as_secs_f64(), Hex::random());
        let mut file = Self(File::create_new(directory.join(name))?);
        file.write(0, bytes(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        Ok(file)
    }

    /// Has this file take the place of whatever earlier ones have from `step` on.
    pub(super) fn start_at(&mut self, step: u64) -> io::Result<()> {
        self.write(step, bytes(EVENT_SESSION_LOG, &integer(SESSION_LOG_STATUS, STATUS_START)))
    }

    pub(super) fn write_scalars(&mut self, step: u64, scalars: &[(String, f64)]) -> io::Result<()> {
        let value = |(name, value): &(String, f64)| {
            let fields =
                [bytes(VALUE_TAG, name.as_bytes()), float(VALUE_SIMPLE_VALUE, *value as f32)];
            bytes(SUMMARY_VALUE, &fields.concat())
        };
        match Vec::from_iter(scalars.iter().flat_map(value)) {
            summary if summary.is_empty() => Ok(()),
            summary => self.write(step, bytes(EVENT_SUMMARY, &summary)),
        }
    }

    fn write(&mut self, step: u64, content: Vec<u8>) -> io::Result<()> {
        let time = double(EVENT_WALL_TIME, now().as_secs_f64());
        let event = [time, integer(EVENT_STEP, step), content].concat();
        let len = (event.len() as u64).to_le_bytes();
        self.0.write_all(&[&len[..], &checksum(&len), &event, &checksum(&event)].concat())
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

// A field starts with its number, and in the low three bits its wire type.

fn integer(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

fn double(field: u8, value: f64) -> Vec<u8> {
    [&[field << 3 | 1][..], &value.to_le_bytes()].concat()
}

fn bytes(field: u8, value: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2][..], &varint(value.len() as u64), value].concat()
}

fn float(field: u8, value: f32) -> Vec<u8> {
    [&[field << 3 | 5][..], &value.to_le_bytes()].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
