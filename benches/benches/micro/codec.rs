use std::hint::black_box;

use burn_ir::{BinaryOpIr, NumericOperationIr, OperationIr, TensorId, TensorIr};
use burn_std::{DType, Shape};
use burnring_ir::commands::{Batch, Command, Message, decode};
use criterion::{Criterion, Throughput};

// Headers are private to their crate, so this program compiles their file for itself.
#[allow(dead_code, unreachable_pub)]
#[path = "../../../crates/comm/core/src/wire/frame.rs"]
mod frame;

use frame::{Header, Stream};

const BATCH_LEN: u64 = 256;

pub(crate) fn frame_header(criterion: &mut Criterion) {
    let header = Header::new(Stream::collective(7, 41), 0x5eed, 64 << 10);
    let bytes = header.encode();
    assert_eq!(Header::decode(&bytes).ok(), Some(header));

    let mut group = criterion.benchmark_group("frame header");
    group.bench_function("encode", |bencher| bencher.iter(|| black_box(&header).encode()));
    group.bench_function("decode", |bencher| bencher.iter(|| Header::decode(black_box(&bytes))));
}

/// A batch of additions, as the router sends it to a worker.
pub(crate) fn command_stream(criterion: &mut Criterion) {
    let tensor = |id| TensorIr::uninit(TensorId::new(id), Shape::new([4, 64, 256]), DType::F32);
    let addition = |id| {
        let operands = BinaryOpIr { lhs: tensor(id), rhs: tensor(id + 1), out: tensor(id + 2) };
        let operation = OperationIr::NumericFloat(DType::F32, NumericOperationIr::Add(operands));
        Message::Command { device: 0, command: Command::Operation(operation) }
    };
    let messages: Vec<Message> = (100_000..100_000 + BATCH_LEN).map(addition).collect();
    let encode = || {
        let mut batch = Batch::default();
        black_box(&messages).iter().for_each(|message| batch.push(message));
        batch.into_parts().0
    };
    let stream = encode();
    assert!(decode(&stream).flatten().eq(messages.iter().cloned()));

    let mut group = criterion.benchmark_group("command stream");
    group.throughput(Throughput::Elements(BATCH_LEN));
    group.bench_function("encode", |bencher| bencher.iter(encode));
    group.bench_function("decode", |bencher| {
        bencher.iter(|| decode(black_box(&stream)).map(black_box).count());
    });
}
