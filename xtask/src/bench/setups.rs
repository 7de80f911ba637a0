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
    pub(super) name: &'static str,
    pub(super) tcp: TcpDefaults,
    pub(super) variables: BTreeMap<String, &'static str>,
}

/// The peers allocate in every large call, and would spend most of it in page faults.
const KEEP_FREED_MEMORY: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000");

/// The first setup is the nearest to the contender's defaults.
pub(super) fn of(contender: Contender, link: Link, is_crowded: bool) -> Vec<Setup> {
    let plain = Setup { contender, name: "", tcp: TcpDefaults::System, variables: BTreeMap::new() };
    let peer = plain.clone().with("", &[KEEP_FREED_MEMORY]);
    match contender {
        Contender::Burnring | Contender::SharedBuffer => {
            let transport = if link == Link::Shm { "shm" } else { "tcp" };
            vec![plain.with("BURNRING_", &[("BACKEND", "native"), ("TRANSPORT", transport)])]
        }
        Contender::OpenMpi => open_mpi(peer, link, is_crowded),
        Contender::Gloo => on_each_network(peer, link),
        Contender::Pytorch => on_each_network(peer.with("", &[("OMP_NUM_THREADS", "1")]), link),
        Contender::BareStaged | Contender::BareShared => vec![plain],
        Contender::BareTcp => on_each_network(plain, link),
    }
}

/// On a link with a limit, all contenders keep the system's choices.
fn on_each_network(setup: Setup, link: Link) -> Vec<Setup> {
    let tuned =
        [("reno", TcpDefaults::Reno), ("reno, short queue", TcpDefaults::RenoWithShortQueue)];
    let tuned = tuned.into_iter().filter(|_| link == Link::Tcp);
    let tuned = tuned.map(|(name, tcp)| Setup { name, tcp, ..setup.clone() });
    [setup.clone()].into_iter().chain(tuned).collect()
}

fn open_mpi(peer: Setup, link: Link, is_crowded: bool) -> Vec<Setup> {
    let base = peer.with(
        "OMPI_MCA_",
        &[
            ("pml", "ob1"),
            // Version 5 takes `vader` for its `sm`.
            ("btl", if link == Link::Shm { "self,vader" } else { "self,tcp" }),
            ("mpi_yield_when_idle", if is_crowded { "1" } else { "0" }),
            ("coll_tuned_use_dynamic_rules", "1"),
        ],
    );
    let named = |name, prefix, values| Setup { name, ..base.clone() }.with(prefix, values);
    if link == Link::Shm {
        let vader = "OMPI_MCA_btl_vader_";
        return vec![
            base.clone(),
            named("two copies", vader, &[("single_copy_mechanism", "none")]),
            named(
                "two copies, eager",
                vader,
                &[
                    ("single_copy_mechanism", "none"),
                    ("eager_limit", "131072"),
                    ("rndv_eager_limit", "131072"),
                    ("max_send_size", "131072"),
                    ("segment_size", "67108864"),
                    ("fbox_size", "65536"),
                ],
            ),
            named("coll sm", "OMPI_MCA_", &[("coll_sm_priority", "100")]),
        ];
    }
    let eager = named(
        "eager",
        "OMPI_MCA_btl_tcp_",
        &[("eager_limit", "2097152"), ("max_send_size", "2097152")],
    );
    let mut setups = on_each_network(base.clone(), link);
    setups.push(match link {
        Link::Tcp => Setup { name: "reno, eager", tcp: TcpDefaults::Reno, ..eager },
        _ => eager,
    });
    setups
}

impl Setup {
    fn with(mut self, prefix: &str, values: &[(&str, &'static str)]) -> Self {
        let named = values.iter().map(|&(name, value)| (format!("{prefix}{name}"), value));
        self.variables.extend(named);
        self
    }

    /// What a running team can be told to use. The first is its default.
    pub(super) fn algorithms(&self, case: &Case, is_crowded: bool) -> Vec<String> {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        match self.contender {
            Contender::Burnring | Contender::SharedBuffer | Contender::Pytorch => words("default"),
            Contender::OpenMpi if self.name == "coll sm" => words("default"),
            Contender::OpenMpi => [words("default"), words(tuned_algorithms(case))].concat(),
            Contender::Gloo => {
                let (functions, classes) = gloo_algorithms(case.collective);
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
    match case.collective {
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

/// Gloo's functions and its classes, as benches/contenders/gloo.cc names them.
fn gloo_algorithms(collective: Collective) -> (&'static str, &'static str) {
    match collective {
        Collective::AllReduce => ("default bcube", "whole-ring chunked-ring halving-doubling"),
        Collective::Broadcast => ("default", "one-to-all"),
        Collective::AllGather => ("default", "ring"),
        Collective::ReduceScatter => ("default", "halving-doubling"),
        Collective::Barrier => ("default", "all-to-all all-to-one"),
        _ => ("default", ""),
    }
}
