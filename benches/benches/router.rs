//! What routing costs: an operation, a move between workers, and memory. The program starts two
//! copies of itself as the workers.
//!
//! `cargo bench --workspace --bench router` gave these figures on a virtual machine with 2 cores of
//! an AMD EPYC. An operation adds two tensors of 16 `f64`, one of them the last result.
//!
//! | | Flex alone | Local device | Worker |
//! |---|---|---|---|
//! | A pipelined operation | 0.20 µs | 1.4 to 1.5 µs | 2.0 µs |
//! | Make a tensor, add, and read | | 28 µs | 125 µs |
//! | Peak memory after 1 million operations | | 21.1 MiB | 21.3 MiB |
//! | Peak memory after 11 million or more | | 21.2 MiB | 21.3 MiB |
//!
//! | 64 MiB from worker to worker | Speed |
//! |---|---|
//! | `to_device`, and a sync of the target | 638 MiB/s |
//! | The group's `send_to`, which also allocates the tensor that arrives | 704 MiB/s |
//! | The group's `send_slice`, into memory that exists | 4,580 MiB/s |

use std::cell::{Cell, RefCell};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use burnring::router::burn::backend::ops::FloatTensorOps;
use burnring::router::burn::backend::{Backend, FloatDType, Shape, read_sync};
use burnring::router::burn::ir::ScalarIr;
use burnring::router::{
    Channel, Flex, FlexDevice, Router, RouterDevice, RouterTensor, Runner, Workers, client, cpu,
    serve,
};
use burnring::{CommResult, DType, ProcessGroup, Settings, TensorData};
use criterion::{Criterion, SamplingMode, Throughput};

/// Gives a worker its rank and the port.
const ROLE: &str = "BURNRING_TEST_BENCH_WORKER";
const MOVED_BYTES: usize = 64 << 20;

fn main() {
    if let Some((rank, port)) = std::env::var(ROLE).ok().as_ref().and_then(|it| it.split_once(' '))
    {
        return work(&join(rank.parse().unwrap(), port.parse().unwrap()));
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start =
        |rank| Command::new(std::env::current_exe()?).env(ROLE, format!("{rank} {port}")).spawn();
    let processes = [1, 2].map(|rank| start(rank).unwrap());
    let workers = Workers::connect(&join(0, port)).unwrap();
    let (local, remote) = (RouterDevice::local(cpu()), workers.devices());

    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(3))
        .configure_from_args();
    millions(&mut criterion, [("local", local), ("worker", remote[0])], &processes[0]);
    operations(&mut criterion, [("local", local), ("worker", remote[0])]);
    moves(&mut criterion, [remote[0], remote[1]]);
    criterion.final_summary();

    workers.close();
    processes.into_iter().for_each(|mut process| assert!(process.wait().unwrap().success()));
}

fn operations(criterion: &mut Criterion, devices: [(&str, RouterDevice); 2]) {
    let mut group = criterion.benchmark_group("router/operation");
    group.bench_function("flex", |it| it.iter_custom(|count| pipeline::<Flex>(count, &FlexDevice)));
    for (name, device) in devices {
        group.bench_function(name, |it| it.iter_custom(|count| pipeline::<Router>(count, &device)));
    }
    group.finish();

    let mut group = criterion.benchmark_group("router/round trip");
    for (name, device) in devices {
        group.bench_function(name, |it| it.iter(|| pipeline::<Router>(1, &device)));
    }
    group.finish();
}

/// The time of `count` additions of two tensors, each to the last result, until that has been read.
fn pipeline<B: Backend>(count: u64, device: &B::Device) -> Duration {
    let start = Instant::now();
    let one = B::float_ones(Shape::new([16]), device, FloatDType::F64);
    let sum = (0..count).fold(one.clone(), |sum, _| B::float_add(sum, one.clone()));
    let sum = read_sync(B::float_into_data(sum)).unwrap();
    let elapsed = start.elapsed();
    assert_eq!(sum.as_slice::<f64>().unwrap(), [(count + 1) as f64; 16]);
    elapsed
}

/// Times a million operations, and shows the peak memory after the first million and after the last.
fn millions(criterion: &mut Criterion, devices: [(&str, RouterDevice); 2], worker: &Child) {
    let mut group = criterion.benchmark_group("router/a million operations");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, device) in devices {
        let mut peaks = Vec::new();
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                pipeline::<Router>(1_000_000, &device);
                peaks.push([std::process::id(), worker.id()].map(peak_memory));
            });
        });
        if let [first, .., last] = &peaks[..] {
            for (place, process) in ["driver", "worker"].iter().enumerate() {
                let (first, last, count) = (&first[place], &last[place], peaks.len());
                println!(
                    "peak memory of the {process}: {first} after 1 million, {last} after {count}"
                );
            }
        }
        assert_eq!(device.live_handles(), Ok(0));
    }
    group.finish();
}

fn peak_memory(process: u32) -> String {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    peak.map_or("unknown", str::trim).to_owned()
}

/// One tensor goes back and forth between the workers: by the router, and by their own group.
fn moves(criterion: &mut Criterion, devices: [RouterDevice; 2]) {
    let mut group = criterion.benchmark_group("router/64 MiB between workers");
    group.throughput(Throughput::Bytes(MOVED_BYTES as u64));
    group.sampling_mode(SamplingMode::Flat).sample_size(10);

    let mut turn = 0;
    for name in ["send_to", "send_slice"] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let start = Instant::now();
                let turns = [turn, turn + count].map(ScalarIr::UInt);
                let done = devices.map(|device| {
                    let (client, done) =
                        (client::<Channel>(&device), (Shape::new([1]), DType::F32));
                    RouterTensor::custom(&client, name, Vec::new(), &[done], turns.into()).remove(0)
                });
                done.into_iter().for_each(|done| _ = done.into_data().unwrap());
                turn += count;
                start.elapsed()
            });
        });
    }

    let mut tensor = Some(<Router>::float_from_data(ramp(), &devices[0]));
    let mut targets = devices.iter().cycle().skip(1);
    group.bench_function("to_device", |bencher| {
        bencher.iter(|| {
            let target = targets.next().unwrap();
            tensor = tensor.take().map(|tensor| tensor.to_device::<Channel>(target));
            target.sync().unwrap();
        });
    });
    assert!(tensor.is_some_and(|tensor| tensor.into_data() == Ok(ramp())));
    group.finish();
}

/// Serves a CPU, with custom operations that pass a tensor back and forth in the group itself.
fn work(group: &ProcessGroup) {
    let (other, tensor, slice) = (3 - group.rank(), Cell::new(None), RefCell::new(Vec::new()));
    let runner = with_bounce(cpu(), "send_to", group, move |group, sends| match sends {
        true => group.send_to(tensor.take().unwrap_or_else(ramp), other, 0),
        false => group.recv_from(other, 0).map(|received| tensor.set(Some(received))),
    });
    let runner = with_bounce(runner, "send_slice", group, move |group, sends| {
        let mut slice = slice.borrow_mut();
        slice.resize(MOVED_BYTES, 1u8);
        if sends {
            group.send_slice(&slice, other, 0)
        } else {
            group.recv_slice(&mut slice, other, 0)
        }
    });
    serve(group, [runner]).unwrap();
}

/// Adds an operation that takes a range of turns. Rank 1 sends in the even ones.
fn with_bounce(
    runner: Runner,
    name: &str,
    group: &ProcessGroup,
    take_turn: impl Fn(&ProcessGroup, bool) -> CommResult<()> + Send + 'static,
) -> Runner {
    let group = group.clone();
    runner.with_custom_op::<Flex>(name, move |handles, call, device| {
        for turn in call.scalars[0].elem::<u64>()..call.scalars[1].elem() {
            take_turn(&group, turn % 2 + 1 == group.rank() as u64).unwrap();
        }
        let done = Flex::float_ones(Shape::new([1]), device, FloatDType::F32);
        handles.register_float_tensor::<Flex>(&call.outputs[0].id, done);
    })
}

fn ramp() -> TensorData {
    TensorData::new((0..MOVED_BYTES / 4).map(|index| index as f32).collect(), [MOVED_BYTES / 4])
}

fn join(rank: usize, port: u16) -> ProcessGroup {
    let settings = Settings::new().rank(rank).world_size(3);
    ProcessGroup::with_settings(&settings.master_addr("127.0.0.1").master_port(port)).unwrap()
}
