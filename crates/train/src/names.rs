//! Walks through a model with the name of each parameter, such as `blocks.0.norm.gamma`.
//!
//! Ranks, checkpoints and pretrained weights all know a parameter by this name.

use burn::Tensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int};

/// Burn's `ModuleVisitor`, with names.
pub(crate) trait NamedVisitor: Sized {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>);

    fn int<const D: usize>(&mut self, _name: String, _param: &Param<Tensor<D, Int>>) {}

    fn bool<const D: usize>(&mut self, _name: String, _param: &Param<Tensor<D, Bool>>) {}

    fn walk(self, model: &impl Module) -> Self {
        let mut walk = Walk { path: Vec::new(), inner: self };
        model.visit(&mut walk);
        walk.inner
    }
}

/// Burn's `ModuleMapper`, with names.
pub(crate) trait NamedMapper: Sized {
    fn replace<const D: usize, K: Basic>(
        &mut self,
        name: String,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter;

    fn apply<M: Module>(self, model: M) -> M {
        model.map(&mut Walk { path: Vec::new(), inner: self })
    }
}

struct Walk<T> {
    path: Vec<String>,
    inner: T,
}

impl<T> Walk<T> {
    fn name(&self) -> String {
        self.path.join(".")
    }
}

impl<V: NamedVisitor> ModuleVisitor for Walk<V> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.inner.float(self.name(), param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.inner.int(self.name(), param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.inner.bool(self.name(), param);
    }
}

impl<M: NamedMapper> ModuleMapper for Walk<M> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.inner.replace(self.name(), param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.inner.replace(self.name(), param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.inner.replace(self.name(), param)
    }
}
