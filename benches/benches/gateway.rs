//! What the gateway costs, beside Burn's remote server alone on Flex and beside Flex itself.
//!
//! `cargo bench --workspace --bench gateway` gave these figures for two local CPU devices, on a
//! virtual machine with 2 cores of an AMD EPYC. Both servers have the same client and socket
//! options.
//!
//! | | Flex directly | burn-remote alone | Gateway |
//! |---|---|---|---|
//! | A pipelined operation | 0.11 µs | 9.1 µs | 9.6 µs |
//! | An operation and its read | | 269 µs | 216 µs |
//! | Upload of 16 MiB | | 57 ms | 70 ms |
//! | Read of 16 MiB | | 60 ms | 86 ms |
//! | Move of 16 MiB | | 0.37 ms | 7.5 ms |
//!
//! In burn-remote a move between two Flex devices of one process shares the buffer, so its figure
//! is only the cost of asking.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use burn::prelude::*;
use burn::remote::RemoteHost;
use burn_remote::server::{BackendServer, WebSocketTransport};
use burnring::router::{Channel, Flex, FlexDevice, Gateway, RouterDevice, cpu};
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};

const BULK_BYTES: usize = 16 << 20;

fn gateway(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let gateway = Gateway::open::<Channel>([(); 2].map(|()| RouterDevice::local(cpu()))).unwrap();
    let remote = burn_remote_alone(&runtime);
    let ways = [("burn-remote", &remote[..]), ("gateway", gateway.devices())];

    let mut group = criterion.benchmark_group("gateway/operation");
    group.bench_function("flex", |bencher| {
        bencher.iter_custom(|count| pipeline(count, &Device::flex()))
    });
    for (name, devices) in ways {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| pipeline(count, &devices[0]))
        });
    }
    group.finish();

    let mut group = criterion.benchmark_group("gateway/round trip");
    for (name, devices) in ways {
        let tensor = Tensor::<1>::zeros([1], &devices[0]);
        group.bench_function(name, |bencher| bencher.iter(|| (tensor.clone() + 1.0).into_data()));
    }
    group.finish();

    let data =
        TensorData::new((0..BULK_BYTES / 4).map(|index| index as f32).collect(), [BULK_BYTES / 4]);
    let mut group = criterion.benchmark_group("gateway/16 MiB");
    group.throughput(Throughput::Bytes(BULK_BYTES as u64));
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, devices) in ways {
        let tensor = Tensor::<1>::from_data(data.clone(), &devices[0]);
        group.bench_function(format!("upload/{name}"), |bencher| {
            let upload =
                |data| (Tensor::<1>::from_data(data, &devices[0]), devices[0].sync().unwrap());
            bencher.iter_batched(|| data.clone(), upload, criterion::BatchSize::PerIteration);
        });
        group.bench_function(format!("read/{name}"), |bencher| bencher.iter(|| tensor.to_data()));
        group.bench_function(format!("move/{name}"), |bencher| {
            bencher.iter(|| (tensor.clone().to_device(&devices[1]), devices[1].sync().unwrap()));
        });
    }
    group.finish();
}

/// The time of `count` additions, each on the result of the last, until the result is read.
fn pipeline(count: u64, device: &Device) -> Duration {
    let start = Instant::now();
    let sum = (0..count).fold(Tensor::<1, Int>::zeros([1], device), |sum, _| sum + 1);
    assert_eq!(sum.into_scalar::<i64>() as u64, count);
    start.elapsed()
}

/// Two Flex devices on Burn's own server, whose socket is set up as the gateway's is.
fn burn_remote_alone(runtime: &tokio::runtime::Runtime) -> Vec<Device> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener).set_tcp_nodelay(true).unwrap();
    let host = RemoteHost::websocket(&format!("ws://{}", listener.local_addr().unwrap()));
    let server = BackendServer::<Flex>::new([FlexDevice; 2]);
    runtime.spawn(server.serve_async(WebSocketTransport::from_listener(listener)));
    host.devices().unwrap().into_vec()
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = gateway
}
criterion_main!(benches);
