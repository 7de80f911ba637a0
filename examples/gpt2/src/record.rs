//! The numbers of a run, for comparing with another or with `compare.py`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use burnring::{Element, TensorData};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::flags::Mode;

/// Flat `f64` tensors, with names such as `tensor.logits`.
#[derive(Default)]
pub(crate) struct Record(BTreeMap<String, TensorData>);

impl Record {
    pub(crate) fn add<E: Element>(&mut self, mode: Mode, name: &str, values: Vec<E>) {
        let shape = [values.len()];
        let data = TensorData::new(values, shape).convert::<f64>();
        self.0.insert(format!("{}.{name}", mode.name()), data);
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let views = self.0.iter().map(|(name, data)| {
            Ok((name, TensorView::new(Dtype::F64, vec![data.num_elements()], data.as_bytes())?))
        });
        let bytes = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?;
        std::fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"))
    }
}
