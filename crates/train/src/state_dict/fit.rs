//! Names what differs between a checkpoint and the run that is to resume it. Burn itself skips
//! what it cannot load, and training would go on with some of its state reset.

use std::collections::{BTreeSet, HashMap};

use burn::Tensor;
use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, TensorData};
use burnring_core::{CommResult, ReduceOp, dtype_name};
use burnring_group::ProcessGroup;

use super::fields::Field;
use super::manifest::{MODEL, Manifest};
use super::misfit;
use super::tensor_file::burn_type;
use crate::names::NamedVisitor;
use crate::outcome::agreed;

/// Checks that the ranks together hold the checkpoint's model.
pub(crate) fn check_model(
    group: &ProcessGroup,
    manifest: &Manifest,
    fields: &[&Field],
) -> CommResult<()> {
    agreed(group, fields.iter().try_for_each(|field| check_field(manifest, field)))?;
    let own = fields.iter().map(|field| field.name.as_str());
    let saved = manifest.tensors.keys().filter_map(|name| name.strip_prefix(MODEL));
    match held_by_none(group, saved.collect(), own.collect())?.first() {
        Some(name) => Err(misfit(format_args!("it has `{name}`, and the model does not"))),
        None => Ok(()),
    }
}

/// Those of the `saved` names that are in no rank's `own`.
pub(crate) fn held_by_none<'a>(
    group: &ProcessGroup,
    saved: Vec<&'a str>,
    own: BTreeSet<&str>,
) -> CommResult<Vec<&'a str>> {
    let mut is_held: Vec<_> = saved.iter().map(|name| u8::from(own.contains(name))).collect();
    group.all_reduce_in_place(&mut is_held, ReduceOp::Max)?;
    Ok(saved.into_iter().zip(is_held).filter_map(|(name, is)| (is == 0).then_some(name)).collect())
}

fn check_field(manifest: &Manifest, field: &Field) -> CommResult<()> {
    let Field { name, region, dtype, .. } = field;
    let Some(entry) = manifest.tensors.get(&format!("{MODEL}{name}")) else {
        return Err(misfit(format_args!("the model has `{name}`, and the checkpoint does not")));
    };
    // Each kind of device has its own width of integers and bools.
    let fits = |saved: DType| match saved.is_float() {
        true => {
            saved == *dtype
                || (saved, *dtype) == (DType::F32, DType::Flex32)
                || field.is_quantized()
        }
        false => !dtype.is_float() && saved.is_bool() == dtype.is_bool(),
    };
    if entry.shape == region.whole && burn_type(entry.dtype).is_some_and(fits) {
        return Ok(());
    }
    Err(misfit(format_args!(
        "`{name}` is {} {:?} in the checkpoint but {} {:?} in the model",
        entry.dtype.to_string().to_lowercase(),
        entry.shape,
        dtype_name(*dtype),
        region.whole
    )))
}

/// Checks that the weights `trained` now are those that `change_model` had left. A program that makes its change at
/// some step would otherwise lose it by resuming after that step.
pub(crate) fn check_trained(
    manifest: &Manifest,
    fields: &[&Field],
    trained: &BTreeSet<String>,
) -> CommResult<()> {
    let Some(saved) = &manifest.trained else { return Ok(()) };
    let odd = fields
        .iter()
        .map(|field| &field.name)
        .find(|it| saved.contains(*it) != trained.contains(*it));
    odd.map_or(Ok(()), |name| {
        let [then, now] = if saved.contains(name) { ["trained", "frozen"] } else { ["frozen", "trained"] };
        Err(misfit(format_args!(
            "`{name}` was {then} after `change_model`, and is now {now}. Make the same changes before \
             resuming, or set `Checkpoints::allow_reset`"
        )))
    })
}

/// Checks that weights which `model` ties have the same `values`, since it would keep only one.
pub(crate) fn check_ties(
    model: &impl Module,
    values: &HashMap<String, TensorData>,
) -> CommResult<()> {
    struct Weights(Vec<(ParamId, String)>);

    impl NamedVisitor for Weights {
        fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
            if param.val().is_require_grad() {
                self.0.push((param.id, name));
            }
        }
    }

    let (weights, mut firsts) = (Weights(Vec::new()).walk(model).0, HashMap::new());
    let bytes = |name| values.get(name).map(TensorData::as_bytes);
    for (id, name) in &weights {
        let first = *firsts.entry(id).or_insert(name);
        if first != name && bytes(first) != bytes(name) {
            return Err(misfit(format_args!(
                "the model ties `{name}` to `{first}`, but they differ in the checkpoint. Give \
                 each a `Param` of its own"
            )));
        }
    }
    Ok(())
}
