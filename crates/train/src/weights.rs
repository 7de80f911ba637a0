//! Making all of a model's tensors the same on every rank, and checking that they still are.

use burn::Tensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::{Payload, ProcessGroup};
use xxhash_rust::xxh3::Xxh3;

/// Returns `model` with rank 0's values in every tensor.
pub(crate) fn broadcast<M: Module>(group: &ProcessGroup, model: M) -> CommResult<M> {
    let mut broadcast = Broadcast { group, outcome: Ok(()) };
    let model = model.map(&mut broadcast);
    broadcast.outcome.map(|()| model)
}

/// Hashes the bytes of every tensor of `model`.
pub(crate) fn digest<M: Module>(model: &M) -> CommResult<u64> {
    let mut digest = Digest { hasher: Xxh3::new(), outcome: Ok(()) };
    // The validation copy holds the latest running statistics.
    model.valid().visit(&mut digest);
    digest.outcome.map(|()| digest.hasher.digest())
}

struct Broadcast<'a> {
    group: &'a ProcessGroup,
    outcome: CommResult<()>,
}

impl Broadcast<'_> {
    fn replace<T: Payload + Clone>(&mut self, own: T) -> T {
        let outcome = self.outcome.clone().and_then(|()| self.group.broadcast(own.clone(), 0));
        outcome.unwrap_or_else(|error| {
            self.outcome = Err(error);
            own
        })
    }
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|own| match own.is_require_grad() {
            true => self.replace(own).require_grad(),
            false => self.replace(own),
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|own| self.replace(own))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|own| self.replace(own))
    }
}

struct Digest {
    hasher: Xxh3,
    outcome: CommResult<()>,
}

impl Digest {
    fn add<const D: usize, K: Basic>(&mut self, tensor: Tensor<D, K>) {
        match tensor.try_into_data() {
            Ok(data) => self.hasher.update(data.as_bytes()),
            Err(error) => {
                let error = CommError::new(ErrorKind::Backend, error);
                self.outcome = Err(error.context("cannot read the weights"));
            }
        }
    }
}

impl ModuleVisitor for Digest {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.val());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.val());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.val());
    }
}
