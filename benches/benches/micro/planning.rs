use std::hint::black_box;

use burnring_core::LinkCost;
use burnring_core::plan::{Collective, Plan, Topology};
use criterion::{BenchmarkId, Criterion};

const RANKS_PER_HOST: usize = 8;

/// Choosing an algorithm, and listing one rank's steps.
pub(crate) fn plan(criterion: &mut Criterion) {
    let calls = [
        ("all-reduce of 8 B", Collective::AllReduce, 8),
        ("all-reduce of 64 MiB", Collective::AllReduce, 64 << 20),
        ("all-to-all of 64 KiB", Collective::AllToAll, 64 << 10),
    ];
    let mut group = criterion.benchmark_group("plan");
    for ranks in [2, 8, 64, 1024] {
        let hosts: Vec<usize> = (0..ranks).map(|rank| rank / RANKS_PER_HOST).collect();
        let cost = if ranks <= RANKS_PER_HOST { LinkCost::MEMORY } else { LinkCost::SOCKET };
        let topology = Topology::new(&hosts, cost);
        for (name, collective, len) in calls {
            group.bench_function(BenchmarkId::new(name, format!("{ranks} ranks")), |bencher| {
                bencher.iter(|| {
                    let algorithm = topology.choose(black_box(collective), black_box(len));
                    Plan::new(collective, algorithm, &topology, 1)
                });
            });
        }
    }
}
