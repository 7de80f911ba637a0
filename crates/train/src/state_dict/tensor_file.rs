//! Safetensors files, read and written a piece at a time. The `safetensors` crate checks the
//! header, but would want the whole file in memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use burn::tensor::DType;
use burnring_core::CommResult;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::runs::runs;
use super::{unreadable, unusable};
use crate::floats::HOST_BOOL;
use crate::placement::Region;

/// Why a file could not be written: the disk's error, or the contents' own.
pub(crate) type WriteError = Box<dyn std::error::Error>;

/// The format's own limit.
const MAX_HEADER_LEN: u64 = 100_000_000;

const TYPES: [(Dtype, DType); 14] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F32, DType::Flex32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U64, DType::U64),
    (Dtype::U32, DType::U32),
    (Dtype::U16, DType::U16),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, HOST_BOOL),
];

pub(crate) fn burn_type(stored: Dtype) -> Option<DType> {
    TYPES.iter().find(|pair| pair.0 == stored).map(|pair| pair.1)
}

pub(crate) fn value_size(stored: Dtype) -> usize {
    stored.bitsize() / 8
}

/// A file whose header agrees with its length. It is not kept open, as a job may have thousands.
#[derive(Debug)]
pub(crate) struct TensorFile {
    pub(crate) path: PathBuf,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub(crate) fn open(path: &Path) -> CommResult<Self> {
        let failed = |error| unreadable(path, error);
        let damaged = |problem: &str| unusable(path, format_args!("is damaged: {problem}"));
        let mut file = open_plain(path).map_err(failed)?;
        let file_len = file.metadata().map_err(failed)?.len();
        let mut header_len = [0; 8];
        if file_len >= 8 {
            file.read_exact(&mut header_len).map_err(failed)?;
        }
        let header_len = u64::from_le_bytes(header_len);
        if header_len > MAX_HEADER_LEN || 8 + header_len > file_len {
            return Err(damaged("it does not start with a whole safetensors header"));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header).map_err(failed)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(&format!("its header is not valid: {error}")))?;

        let data_start = 8 + header_len;
        let (found, expected) = (file_len - data_start, header.data_len() as u64);
        if found != expected {
            return Err(damaged(&format!("it has {found} bytes of data, and not {expected}")));
        }
        Ok(Self { path: path.to_owned(), header, data_start })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    /// Reads only the bytes of `region`, whose whole is the tensor that `info` describes.
    pub(crate) fn read(&self, info: &TensorInfo, region: &Region) -> CommResult<Vec<u8>> {
        let size = value_size(info.dtype);
        let read = || {
            let (mut file, mut bytes) = (open_plain(&self.path)?, vec![0; region.len() * size]);
            let (start, mut filled) = (self.data_start + info.data_offsets.0 as u64, 0);
            for run in runs(region, size) {
                file.seek(SeekFrom::Start(start + run.start as u64))?;
                file.read_exact(&mut bytes[filled..][..run.len()])?;
                filled += run.len();
            }
            Ok(bytes)
        };
        read().map_err(|error| unreadable(&self.path, error))
    }
}

/// Opening a named pipe would wait for ever.
pub(crate) fn open_plain(path: &Path) -> io::Result<File> {
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a plain file")),
    }
}

pub(crate) fn stored_type(dtype: DType) -> Option<Dtype> {
    TYPES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

/// Writes `tensors`, each a name, a type and a shape. It asks for their bytes by index, one at a time.
pub(crate) fn write<B: AsRef<[u8]>>(
    file: &mut dyn Write,
    tensors: &[(&str, Dtype, Vec<usize>)],
    notes: Option<HashMap<String, String>>,
    mut bytes_of: impl FnMut(usize) -> CommResult<B>,
) -> Result<(), WriteError> {
    // Wider values come first, so that a reader that maps the file finds all aligned.
    let mut order = Vec::from_iter(0..tensors.len());
    order.sort_by_key(|&index| Reverse(tensors[index].1.bitsize()));
    let (mut infos, mut start) = (Vec::new(), 0_usize);
    for (name, dtype, shape) in order.iter().map(|&index| tensors[index].clone()) {
        let end = start.checked_add(shape.iter().product::<usize>() * value_size(dtype));
        let end = end.ok_or("the tensors are too large")?;
        infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }
    let mut header = serde_json::to_vec(&Metadata::new(notes, infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    order.into_iter().try_for_each(|index| Ok(file.write_all(bytes_of(index)?.as_ref())?))
}
