use std::collections::BTreeSet;

use serde::Serialize;

use super::tokenizer::Example;

/// Examples that run as one sequence, and do not attend to each other.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Sequence(pub Vec<Example>);

/// Puts the longest first, each where it leaves the least room. None may be longer than `len`.
pub(super) fn pack(mut examples: Vec<Example>, len: usize) -> Vec<Sequence> {
    examples.sort_by_key(|example| std::cmp::Reverse(example.len()));
    let (mut sequences, mut rooms) = (Vec::<Sequence>::new(), BTreeSet::new());
    for example in examples {
        let (room, index) =
            rooms.range((example.len(), 0)..).next().copied().unwrap_or((len, sequences.len()));
        if !rooms.remove(&(room, index)) {
            sequences.push(Sequence(Vec::new()));
        }
        rooms.insert((room - example.len(), index));
        sequences[index].0.push(example);
    }
    sequences
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn examples_fill_few_sequences_and_none_is_lost() {
        let example =
            |len: usize| Example { tokens: vec![0; len + 1], counted: vec![true; len + 1] };
        let sequences = pack([3, 10, 4, 6, 2, 7, 5].map(example).to_vec(), 10);
        let lens = Vec::from_iter(
            sequences.iter().map(|it| Vec::from_iter(it.0.iter().map(Example::len))),
        );
        assert_eq!(lens, [vec![10], vec![7, 3], vec![6, 4], vec![5, 2]]);
    }
}
