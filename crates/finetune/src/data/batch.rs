use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;
use burnring::plan::Plan;

use super::packing::Sequence;
use super::tokenizer::Example;
use crate::llama::{Targets, Tokens};

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub tokens: Tokens,
    pub targets: Targets,
}

#[derive(Clone)]
pub(crate) struct SequenceBatcher {
    plan: Plan,
    window: usize,
}

/// One token of a sequence.
#[derive(Clone, Copy)]
struct Place {
    id: u32,
    position: usize,
    target: Option<u32>,
}

impl SequenceBatcher {
    pub(crate) fn new(plan: &Plan, window: Option<usize>) -> Self {
        Self { plan: plan.clone(), window: window.unwrap_or(usize::MAX) }
    }
}

impl Batcher<Sequence, Batch> for SequenceBatcher {
    fn batch(&self, sequences: Vec<Sequence>, device: &Device) -> Batch {
        let places = |Example { tokens, counted }: &Example| {
            let place = |at: usize| Place {
                id: tokens[at],
                position: at,
                target: counted[at + 1].then_some(tokens[at + 1]),
            };
            Vec::from_iter((0..tokens.len() - 1).map(place))
        };
        let rows =
            Vec::from_iter(sequences.iter().map(|it| Vec::from_iter(it.0.iter().flat_map(places))));
        // Every rank of a ring needs a token.
        let ring = self
            .plan
            .mesh()
            .and_then(|mesh| mesh.group("sequence").ok())
            .map_or(1, |it| it.world_size());
        let len = rows.iter().map(Vec::len).fold(ring, usize::max);
        // On the CPU, so that reading them waits for no GPU.
        let own = self
            .plan
            .own_tokens(Tensor::<1, Int>::arange(0..len as i64, &Device::flex()), 0)
            .into_data();
        let padding = Place { id: 0, position: 0, target: None };
        let all = Vec::from_iter(rows.iter().flat_map(|row| {
            own.iter().map(|at: i64| (at as usize, *row.get(at as usize).unwrap_or(&padding)))
        }));

        let tensor = |value: &dyn Fn(usize, Place) -> usize| {
            let values = all.iter().map(|&(at, place)| value(at, place) as i64).collect();
            Tensor::from_data(TensorData::new(values, [rows.len(), own.num_elements()]), device)
        };
        let tokens = Tokens {
            ids: tensor(&|_, place| place.id as usize),
            positions: tensor(&|_, place| place.position),
            starts: tensor(&|at, place| at - place.position.min(self.window - 1)),
        };
        let counted =
            all.iter().zip(0..).filter_map(|((_, place), at)| Some((at, i64::from(place.target?))));
        let (mut places, mut ids): (Vec<i64>, Vec<i64>) = counted.unzip();
        let count = ids.len();
        places.resize(count.max(1), 0);
        ids.resize(count.max(1), 0);
        let [places, ids] = [places, ids].map(|values| Tensor::from_data(&values[..], device));
        Batch { tokens, targets: Targets { places, ids, count } }
    }
}
