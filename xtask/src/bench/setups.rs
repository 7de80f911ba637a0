//! The settings that are tried for each contender. In each case it races with its fastest.

use std::collections::BTreeMap;

use serde::Serialize;

use super::case::{Case, Collective, KIB, Link};
use super::contender::Contender;
use super::network::TcpDefaults;

/// What a contender's processes start with.
#[derive(Clone, Serialize)]
pub(super) struct Setup {
    pub(super) contender: Contender,
    name: &'static str,
    pub(super) is_pinned: bool,
    /// Whether it runs under `SCHED_BATCH`, where a thread that wakes lets the running one go on.
    pub(super) is_batch: bool,
    pub(super) tcp: TcpDefaults,
    pub(super) variables: BTreeMap<String, &'static str>,
}

#[derive(Clone, Copy)]
pub(super) struct Conditions {
    pub(super) link: Link,
    pub(super) is_crowded: bool,
    pub(super) can_set_tcp_defaults: bool,
}

/// The peers allocate in every large call, and would spend most of it in page faults.
const KEEP_FREED_MEMORY: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000");

/// The first setup is the nearest to the contender's defaults.
pub(super) fn of(contender: Contender, conditions: Conditions) -> Vec<Setup> {
    let (tcp, variables) = (TcpDefaults::System, BTreeMap::new());
    let plain = Setup { contender, name: "", is_pinned: true, is_batch: false, tcp, variables };
    let mut tuned = plain.clone().with("", &[KEEP_FREED_MEMORY]);
    if conditions.can_set_tcp_defaults {
        tuned.tcp = TcpDefaults::Reno;
    }
    // Gloo's I/O thread spins for a whole time slice if it preempts the holder of a lock.
    tuned.is_batch = matches!(contender, Contender::Gloo | Contender::Pytorch);
    let unpinned = Setup { is_pinned: false, ..tuned.named("unpinned") };
    let with_each_queue = |mut setups: Vec<Setup>| {
        if conditions.can_set_tcp_defaults {
            let short = |setup| Setup { tcp: TcpDefaults::RenoWithShortQueue, ..setup };
            setups.extend(setups.clone().into_iter().map(short));
        }
        setups
    };

    match contender {
        Contender::Burnring | Contender::SharedBuffer => {
            let transport = if conditions.link == Link::Shm { "shm" } else { "tcp" };
            // No peer encrypts.
            let settings = [("BACKEND", "native"), ("TRANSPORT", transport), ("ENCRYPTION", "off")];
            vec![plain.with("BURNRING_", &settings)]
        }
        Contender::UntunedMpi => vec![plain.with_mpi_basics(conditions)],
        Contender::Mpich => with_each_queue(mpich(tuned, conditions)),
        Contender::OpenMpi | Contender::OpenMpi5 => {
            let all = with_each_queue(open_mpi(tuned, conditions.link)).into_iter();
            let all = all.map(|setup| setup.with_mpi_basics(conditions));
            all.map(|setup| setup.with(MCA, &[("coll_tuned_use_dynamic_rules", "1")])).collect()
        }
        Contender::Gloo => with_each_queue(vec![tuned, unpinned]),
        Contender::Pytorch => {
            [tuned, unpinned].map(|setup| setup.with("", &[("OMP_NUM_THREADS", "1")])).into()
        }
        Contender::BareStaged | Contender::BareShared | Contender::BareTcp => {
            with_each_queue(vec![tuned])
        }
    }
}

const MCA: &str = "OMPI_MCA_";

/// A component of Open MPI with algorithms of its own, in place of those of `tuned`.
const COLL_SM: &str = "coll sm";

fn open_mpi(base: Setup, link: Link) -> Vec<Setup> {
    let btl = match (link, base.contender) {
        (Link::Shm, Contender::OpenMpi5) => "OMPI_MCA_btl_sm_",
        (Link::Shm, _) => "OMPI_MCA_btl_vader_",
        _ => "OMPI_MCA_btl_tcp_",
    };
    // Each limit has room for a header beside a round number of bytes.
    let eager = |name, bytes| {
        let limits = ["eager_limit", "rndv_eager_limit", "max_send_size"].map(|it| (it, bytes));
        base.named(name).with(btl, &limits)
    };
    if link != Link::Shm {
        return vec![base.clone(), eager("eager 2M", "2097300")];
    }
    let two_copies = |name, bytes| {
        let room = [("segment_size", "67108864"), ("fbox_size", "65536")];
        // Version 4 has the first switch, and version 5 the second.
        let switches = [("btl_vader_single_copy_mechanism", "none"), ("smsc", "^cma")];
        eager(name, bytes).with(btl, &room).with(MCA, &switches)
    };
    vec![
        base.clone(),
        two_copies("two copies of 32K", "32900"),
        two_copies("two copies of 128K", "131200"),
        two_copies("two copies of 512K", "524500"),
        base.named(COLL_SM).with(MCA, &[("coll_sm_priority", "100")]),
    ]
}

const CVAR: &str = "MPIR_CVAR_";

/// MPICH's own algorithms for shared memory, in place of those that send messages.
const POSIX: &str = "posix";

fn mpich(mut base: Setup, Conditions { link, is_crowded, .. }: Conditions) -> Vec<Setup> {
    if is_crowded {
        // That makes it yield whenever it finds nothing to do.
        let yielding = [("", "1"), ("_NO_PROGRESS_COUNT", "1")];
        base = base.with("MPIR_CVAR_CH4_PROGRESS_THROTTLE", &yielding);
    }
    // That makes `pipelined_tree` a chain.
    base = base.with("MPIR_CVAR_BCAST_TREE_", &[("KVAL", "1"), ("PIPELINE_CHUNK_SIZE", "32768")]);
    // With these, the algorithm that is asked for is the one that runs.
    let generic = [("DEVICE_COLLECTIVES", "none")];
    if link != Link::Shm {
        let only_tcp = [("UCX_TLS", "tcp,self"), ("FI_PROVIDER", "tcp")];
        let base = base.with("", &only_tcp).with(CVAR, &generic).with(CVAR, &[("NOLOCAL", "1")]);
        let over = |name| base.named(name).with(CVAR, &[("CH4_NETMOD", name)]);
        return vec![over("ucx"), over("ofi")];
    }
    let cells = [("CH4_SHM_POSIX_IQUEUE_CELL_SIZE", "66000"), ("CH4_PACK_BUFFER_SIZE", "66000")];
    let two_copies = [&[("CH4_CMA_ENABLE", "0")], &cells[..]].concat();
    let posix = [
        ("ALLREDUCE_POSIX_INTRA_ALGORITHM", "release_gather"),
        ("BARRIER_POSIX_INTRA_ALGORITHM", "release_gather"),
        ("BCAST_POSIX_INTRA_ALGORITHM", "release_gather"),
        ("REDUCE_POSIX_INTRA_ALGORITHM", "release_gather"),
    ];
    vec![
        base.clone(),
        base.named("generic").with(CVAR, &generic),
        base.named("two copies").with(CVAR, &generic).with(CVAR, &two_copies),
        base.named(POSIX).with(CVAR, &posix),
    ]
}

impl Setup {
    /// What tells it from its contender's other setups. The first has no words.
    pub(super) fn label(&self) -> String {
        let queue = if self.tcp == TcpDefaults::RenoWithShortQueue { "short queue" } else { "" };
        format!("{} {queue}", self.name).trim().to_owned()
    }

    fn named(&self, name: &'static str) -> Self {
        Self { name, ..self.clone() }
    }

    fn with(mut self, prefix: &str, values: &[(&str, &'static str)]) -> Self {
        let named = values.iter().map(|&(name, value)| (format!("{prefix}{name}"), value));
        self.variables.extend(named);
        self
    }

    /// Open MPI yields by itself when it knows that ranks share cores, but these are pinned for it.
    fn with_mpi_basics(self, Conditions { link, is_crowded, .. }: Conditions) -> Self {
        // Version 5 takes `vader` for its `sm`.
        let btl = if link == Link::Shm { "self,vader" } else { "self,tcp" };
        let yields = if is_crowded { "1" } else { "0" };
        self.with(MCA, &[("pml", "ob1"), ("btl", btl), ("mpi_yield_when_idle", yields)])
    }

    /// What a running team can be told to use. The first is its default.
    pub(super) fn algorithms(&self, case: &Case, is_crowded: bool) -> Vec<String> {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        match self.contender {
            Contender::Burnring
            | Contender::SharedBuffer
            | Contender::UntunedMpi
            | Contender::Pytorch => words("default"),
            _ if [COLL_SM, POSIX].contains(&self.name) => words("default"),
            Contender::Mpich if self.name.is_empty() => words("default"),
            Contender::Mpich => [words("default"), words(mpich_algorithms(case))].concat(),
            Contender::OpenMpi | Contender::OpenMpi5 => {
                [words("default"), words(tuned_algorithms(case))].concat()
            }
            Contender::Gloo => {
                let (functions, classes) = gloo_algorithms(case);
                let mut all = [words(functions), words(classes)].concat();
                // Without the I/O thread both sides block in a send that their sockets cannot hold.
                if case.bytes <= 64 * KIB {
                    let waiting = if is_crowded { "+blocking" } else { "+polling" };
                    all.extend(words(classes).into_iter().map(|name| name + waiting));
                }
                all
            }
            Contender::BareStaged | Contender::BareShared | Contender::BareTcp => {
                words("262144 524288 65536 16384")
            }
        }
    }
}

fn tuned_algorithms(case: &Case) -> &'static str {
    let is_slow = case.link == Link::Gigabit;
    match case.collective {
        Collective::Broadcast if is_slow => {
            "basic_linear binomial pipeline/16384 pipeline/131072 scatter_allgather"
        }
        Collective::Reduce if is_slow => {
            "linear binomial pipeline/16384 pipeline/131072 rabenseifner"
        }
        Collective::AllReduce => {
            "basic_linear recursive_doubling ring segmented_ring/131072 segmented_ring/1048576 \
             rabenseifner"
        }
        Collective::Broadcast => "basic_linear binomial pipeline/131072 scatter_allgather",
        Collective::Reduce => "linear binomial binomial/131072 pipeline/131072 rabenseifner",
        Collective::AllGather => "linear bruck recursive_doubling ring neighbor",
        Collective::ReduceScatter => "non-overlapping recursive_halving ring butterfly",
        Collective::AllToAll => "linear pairwise modified_bruck",
        Collective::Gather => "basic_linear binomial linear_sync",
        Collective::Scatter => "basic_linear binomial linear_nb",
        Collective::Barrier => "linear recursive_doubling bruck tree",
        Collective::LatePeer => "",
    }
}

fn mpich_algorithms(case: &Case) -> &'static str {
    match case.collective {
        Collective::AllReduce => "recursive_doubling reduce_scatter_allgather ring",
        Collective::Broadcast => "binomial scatter_ring_allgather pipelined_tree",
        Collective::Reduce => "binomial reduce_scatter_gather",
        Collective::AllGather => "brucks recursive_doubling ring",
        Collective::ReduceScatter => "pairwise recursive_halving",
        Collective::AllToAll => "brucks pairwise scattered",
        Collective::Barrier => "k_dissemination recexch",
        Collective::Gather | Collective::Scatter | Collective::LatePeer => "",
    }
}

/// Gloo's functions and its classes, as benches/contenders/gloo.cc names them.
fn gloo_algorithms(case: &Case) -> (&'static str, &'static str) {
    match case.collective {
        Collective::AllReduce => ("default bcube", "whole-ring chunked-ring halving-doubling"),
        Collective::Broadcast => ("default", "one-to-all"),
        Collective::AllGather => ("default", "ring"),
        // It overwrites what it has yet to send, unless the socket takes all of that at once.
        Collective::ReduceScatter if case.bytes <= 64 * KIB => ("default", "halving-doubling"),
        Collective::Barrier => ("default", "all-to-all all-to-one"),
        _ => ("default", ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_loopback_each_setup_of_a_peer_is_tried_with_both_queues() {
        let loopback =
            Conditions { link: Link::Tcp, is_crowded: false, can_set_tcp_defaults: true };
        let labels = |peer| of(peer, loopback).iter().map(Setup::label).collect::<Vec<_>>();
        assert_eq!(
            labels(Contender::OpenMpi),
            ["", "eager 2M", "short queue", "eager 2M short queue"]
        );
        assert_eq!(
            labels(Contender::Gloo),
            ["", "unpinned", "short queue", "unpinned short queue"]
        );
    }
}
