//! What each stage does and in which order, as arithmetic alone.

use std::ops::Range;

/// One pass over the micro-batch with this number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Forward(usize),
    Backward(usize),
}

/// The one-forward-one-backward schedule of `stage`.
///
/// A stage runs ahead by one forward pass for each stage after it, which fills the pipeline, and
/// then alternates. So it holds the activations of at most `stages - stage` micro-batches. Both
/// kinds of pass go through the micro-batches in order.
pub(super) fn actions(stage: usize, stages: usize, count: usize) -> impl Iterator<Item = Action> {
    let lead = stages - stage - 1;
    (0..count + lead).flat_map(move |turn| {
        let forward = (turn < count).then_some(Action::Forward(turn));
        forward.into_iter().chain(turn.checked_sub(lead).map(Action::Backward))
    })
}

/// The layers of `stage`. Those that are left over go to the middle stages, then to the first, and
/// never to the last, because the ends also have the embedding and the loss.
pub(super) fn layers(stage: usize, stages: usize, count: usize) -> Range<usize> {
    let (each, left_over) = (count / stages, count % stages);
    let first_with_more = usize::from(left_over + 1 < stages);
    let start = |stage: usize| stage * each + stage.saturating_sub(first_with_more).min(left_over);
    start(stage)..start(stage + 1)
}

#[cfg(test)]
mod tests {
    use super::Action::{Backward, Forward};
    use super::*;

    /// Runs all stages in lockstep, where an action takes one tick once its input is there. Returns
    /// the ticks, and the most micro-batches that each stage held.
    fn simulate(stages: usize, count: usize) -> (usize, Vec<usize>) {
        let mut left: Vec<_> =
            (0..stages).map(|it| actions(it, stages, count).peekable()).collect();
        let (mut forwards, mut backwards) = (vec![0; stages], vec![0; stages]);
        let (mut ticks, mut most_held) = (0, vec![0; stages]);
        while left.iter_mut().any(|actions| actions.peek().is_some()) {
            let is_ready = |stage: usize, action: &Action| match *action {
                Forward(number) => stage == 0 || forwards[stage - 1] > number,
                Backward(number) => stage == stages - 1 || backwards[stage + 1] > number,
            };
            let taken: Vec<_> = (0..stages)
                .filter_map(|stage| Some((stage, left[stage].next_if(|it| is_ready(stage, it))?)))
                .collect();
            assert!(!taken.is_empty(), "{stages} stages deadlock on {count} micro-batches");
            for (stage, action) in taken {
                // Messages carry no number, so each kind of pass must go in order.
                let (done, number) = match action {
                    Forward(number) => (&mut forwards[stage], number),
                    Backward(number) => (&mut backwards[stage], number),
                };
                assert_eq!(std::mem::replace(done, number + 1), number);
                assert!(backwards[stage] <= forwards[stage]);
                most_held[stage] = most_held[stage].max(forwards[stage] - backwards[stage]);
            }
            ticks += 1;
        }
        assert_eq!([forwards, backwards], [vec![count; stages], vec![count; stages]]);
        (ticks, most_held)
    }

    #[test]
    fn no_size_deadlocks_idles_more_than_it_must_or_holds_more_than_its_depth() {
        for stages in 1..=17 {
            assert_eq!(simulate(stages, 0), (0, vec![0; stages]));
            for count in 1..=40 {
                let held = (0..stages).map(|stage| count.min(stages - stage)).collect();
                assert_eq!(simulate(stages, count), (2 * (count + stages - 1), held));
            }
        }
    }

    #[test]
    fn every_layer_has_one_stage_and_the_ends_get_the_fewest() {
        let sizes = |stages, count| -> Vec<_> {
            (0..stages).map(|stage| layers(stage, stages, count).len()).collect()
        };
        assert_eq!(sizes(2, 5), [3, 2]);
        assert_eq!(sizes(4, 6), [1, 2, 2, 1]);
        assert_eq!(sizes(4, 7), [2, 2, 2, 1]);
        assert_eq!(sizes(3, 1), [0, 1, 0]);
        for stages in 1..=9 {
            for count in 0..=30 {
                let all = (0..stages).flat_map(|stage| layers(stage, stages, count));
                assert!(all.eq(0..count), "{count} layers on {stages} stages");
            }
        }
    }
}
