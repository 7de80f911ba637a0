//! Keeps fields that hold one parameter tied. A published file stores it under one of their names.

use std::collections::HashMap;

use burn::Tensor;
use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::TensorData;
use burnring_core::CommResult;
use xxhash_rust::xxh3::xxh3_64;

use super::Source;
use crate::names::NamedVisitor;
use crate::placement::{Region, is_trained, region_of, shape_of};
use crate::state_dict::fields::Field;
use crate::state_dict::misfit;

/// A frozen clone of a trained weight keeps its id, but may hold other values, as a teacher does.
type Identity = (ParamId, bool);

fn identity<const D: usize>(param: &Param<Tensor<D>>) -> Identity {
    (param.id, is_trained(param))
}

/// The floats of one model that share their [`Identity`] with another.
pub(super) struct Ties {
    ids: HashMap<String, Identity>,
    /// The first field that was loaded with each region, and the hash of its values.
    loaded: HashMap<(Identity, Region), (String, u64)>,
}

impl Ties {
    /// Gives each tied field whose source is not `is_stored` that of one whose source is.
    pub(super) fn share_sources(
        model: &impl Module,
        sources: &mut HashMap<String, Source>,
        is_stored: impl Fn(&Source) -> bool,
    ) -> CommResult<Self> {
        let mut ids = HashMap::new();
        let tied = Holders::default().walk(model).0.into_iter().filter(|(_, all)| all.len() > 1);
        for (id, fields) in tied {
            ids.extend(fields.iter().map(|(name, _)| (name.clone(), id)));
            let (stored, absent): (Vec<_>, Vec<_>) =
                fields.into_iter().partition(|(name, _)| is_stored(&sources[name]));
            for (name, shape) in absent {
                if let Some((other, _)) = stored.iter().find(|(_, other)| *other == shape) {
                    sources.insert(name, sources[other].clone());
                } else if let Some((other, _)) = stored.first() {
                    return Err(misfit(format_args!(
                        "`{name}` is made from `{other}`, whose `ParamId` it has, but its shape \
                         differs. Give `load_with` its source too, such as that tensor `transposed()`"
                    )));
                }
            }
        }
        Ok(Self { ids, loaded: HashMap::new() })
    }

    /// Refuses other `values` than those of a field that this one is tied to.
    pub(super) fn check(&mut self, field: &Field, values: &TensorData) -> CommResult<()> {
        let Some(&id) = self.ids.get(&field.name) else { return Ok(()) };
        let hash = xxh3_64(&values.clone().convert::<f32>().into_bytes());
        let own = (field.name.clone(), hash);
        match self.loaded.entry((id, field.region.clone())).or_insert(own) {
            (_, expected) if *expected == hash => Ok(()),
            (first, _) => Err(misfit(format_args!(
                "it is tied to `{first}`, but the files have other values for it. Build it as a \
                 parameter of its own and not as a clone, or skip one of the two"
            ))),
        }
    }

    /// Makes the loaded fields hold one tensor again, which then gets the gradients of all uses.
    pub(super) fn restore<M: Module>(self, model: M) -> M {
        match self.loaded.is_empty() {
            true => model,
            false => model.map(&mut Firsts(self.loaded.into_keys().map(|it| (it, None)).collect())),
        }
    }
}

/// For each id, the name and the whole shape of the fields that have it.
#[derive(Default)]
struct Holders(HashMap<Identity, Vec<(String, Vec<usize>)>>);

impl NamedVisitor for Holders {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
        self.0.entry(identity(param)).or_default().push((name, region_of(&shape_of(param)).whole));
    }
}

struct Firsts(HashMap<(Identity, Region), Option<DispatchTensor>>);

impl ModuleMapper for Firsts {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(first) = self.0.get_mut(&(identity(&param), region_of(&shape_of(&param)))) else {
            return param;
        };
        let first = first.get_or_insert_with(|| param.base().into_dispatch());
        let first = Tensor::<D>::from_dispatch(first.clone());
        let kind = |it: &Tensor<D>| (it.dtype(), it.device(), it.is_require_grad());
        param.map(|own| if kind(&own) == kind(&first) { first } else { own })
    }
}
