//! Who is measured, and in which cases.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::case::{Case, Collective, Link};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Contender {
    /// burnring on ordinary slices
    Burnring,
    /// burnring in a SharedBuffer
    SharedBuffer,
    /// The system's Open MPI
    OpenMpi,
    /// Open MPI 5 from conda-forge
    OpenMpi5,
    /// MPICH 5 from conda-forge
    Mpich,
    /// The system's Open MPI, told nothing but the transport
    UntunedMpi,
    /// Gloo, called from C++
    Gloo,
    /// Gloo, called through torch.distributed
    Pytorch,
    /// A bare loop that copies private buffers through shared slots
    BareStaged,
    /// A bare loop that reads the other rank's buffer in place
    BareShared,
    /// A bare exchange over a socket
    BareTcp,
}

use Contender::*;

impl Contender {
    pub(super) const PEERS: [Self; 6] = [OpenMpi, OpenMpi5, Mpich, UntunedMpi, Gloo, Pytorch];
    pub(super) const BARE_LOOPS: [Self; 3] = [BareStaged, BareShared, BareTcp];

    pub(super) fn is_ours(self) -> bool {
        matches!(self, Burnring | SharedBuffer)
    }

    pub(super) fn is_mpi(self) -> bool {
        matches!(self, OpenMpi | OpenMpi5 | Mpich | UntunedMpi)
    }

    pub(super) fn enters(self, case: &Case) -> bool {
        let is_shm = case.link == Link::Shm;
        let suits_bare_loop = case.ranks == 2 && !case.is_about_waiting();
        match self {
            Burnring | OpenMpi | OpenMpi5 | Mpich | UntunedMpi => true,
            SharedBuffer => is_shm && case.collective.has_size(),
            Gloo | Pytorch => !is_shm,
            BareStaged => is_shm && suits_bare_loop,
            BareShared => is_shm && suits_bare_loop && case.collective == Collective::AllReduce,
            BareTcp => !is_shm && suits_bare_loop,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Burnring => "burnring",
            SharedBuffer => "SharedBuffer",
            OpenMpi => "Open MPI",
            OpenMpi5 => "Open MPI 5",
            Mpich => "MPICH",
            UntunedMpi => "untuned MPI",
            Gloo => "Gloo",
            Pytorch => "PyTorch",
            BareStaged => "bare, staged",
            BareShared => "bare, shared",
            BareTcp => "bare TCP",
        })
    }
}
