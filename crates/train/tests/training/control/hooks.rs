use std::sync::mpsc;

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_testkit::{on_processes, on_threads};
use burnring_train::{TrainerOptions, Update};

use crate::fixture::*;
use crate::planned::model::{Run, history};

/// What a hook that triples the embedding's gradient sees, and what becomes of the model.
fn reweighted(run: &mut Run) -> Vec<f64> {
    let (sender, seen) = mpsc::channel();
    run.trainer.before_update(move |update| {
        let of_words = update.norm_of(|name| name.starts_with("words"))?;
        sender
            .send([update.number() as f64, update.loss(), update.gradient_norm(), of_words])
            .unwrap();
        assert!(
            update
                .gradients()
                .all(|(_, region, flat)| flat.dims() == [region.shape().iter().product::<usize>()])
        );
        update.map_gradients(
            |name, _, gradient| if name == "words.weight" { gradient * 3.0 } else { gradient },
        )
    });
    let (steps, seen) = (run.steps(2), Vec::from_iter(seen.try_iter()));
    for (step, [number, loss, norm, of_words]) in steps.iter().zip(seen.clone()) {
        assert_eq!([number, loss], [step.number as f64, step.loss]);
        assert_close(
            &[step.gradient_norm.unwrap()],
            &[(norm * norm + 8.0 * of_words * of_words).sqrt()],
            1e-5,
        );
    }
    [seen.concat(), history(&steps), run.logits()].concat()
}

#[test]
fn a_hook_sees_and_changes_the_same_gradients_under_every_strategy() {
    on_processes(3, |group| {
        let alone = group.subgroup(&[group.rank()]).unwrap();
        let expected = reweighted(&mut Run::new(&alone, "ddp", TrainerOptions::default()));
        for plan in ["ddp", "zero", "fsdp", "tensor", "pipeline"] {
            assert_close(
                &reweighted(&mut Run::new(&group, plan, TrainerOptions::default())),
                &expected,
                2e-5,
            );
        }
    });
}

#[test]
fn the_optimizer_gets_the_changed_gradients() {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Net::new(0), sgd());
        trainer.before_update(|update| update.map_gradients(|_, _, gradient| gradient.ones_like()));
        step(&mut trainer, [Batch::for_ranks(0)[group.rank()].clone()], Net::terms);
        assert_close(
            &values(trainer.model()),
            &Vec::from_iter(values(&Net::new(0)).iter().map(|it| it - RATE)),
            1e-6,
        );
    });
}

#[test]
fn one_ranks_veto_skips_the_step_on_all() {
    on_threads(3, |group| {
        let [mut run, mut plain] =
            [(); 2].map(|()| Run::new(&group, "fsdp", TrainerOptions::default()));
        if group.rank() == 2 {
            run.trainer.before_update(|update| {
                (update.number() == 2).then(|| update.skip("a spike"));
                Ok(())
            });
        }
        let mut steps = run.steps(3);

        let cause = steps.remove(1).skipped.unwrap();
        assert!(cause.rank() == Some(2) && cause.root_cause().contains("a spike"), "{cause}");
        assert_eq!(history(&steps), history(&plain.steps(2)));
    });
}

#[test]
fn ranks_whose_hooks_disagree_are_told_and_keep_their_weights() {
    type Hook = fn(usize, &mut Update) -> CommResult<()>;
    let hooks: [(&str, Hook, &str); 5] = [
        (
            "zero",
            |rank, it| if rank == 0 { it.map_gradients(|_, _, own| own * 2.0) } else { Ok(()) },
            "on rank 0 but not on ranks 1-2",
        ),
        (
            "ddp",
            |rank, it| it.map_gradients(|_, _, own| own * (1 + rank / 2) as f64),
            "differs between ranks 0-1 and rank 2",
        ),
        (
            "ddp",
            |rank, it| if rank == 1 { it.norm_of(|_| true).map(drop) } else { Ok(()) },
            "differs between ranks",
        ),
        (
            "fsdp",
            |rank, _| {
                if rank == 1 { Err(CommError::new(ErrorKind::InvalidCall, "no")) } else { Ok(()) }
            },
            "on rank 1: no",
        ),
        ("ddp", |_, it| it.map_gradients(|_, _, own| own.sum()), "has 42 values, and not 1"),
    ];
    for (plan, hook, expected) in hooks {
        on_threads(3, |group| {
            let (mut run, rank) = (Run::new(&group, plan, TrainerOptions::default()), group.rank());
            let before = run.trainer.weight_digest().unwrap();
            run.trainer.before_update(move |update| hook(rank, update));
            assert_says(run.try_step(), &[expected]);
            assert_eq!(run.trainer.weight_digest().unwrap(), before);
        });
    }
}

#[test]
fn a_gradient_that_a_hook_ruins_skips_the_step() {
    on_threads(3, |group| {
        let (mut run, factor) = (
            Run::new(&group, "zero", TrainerOptions::default()),
            [1.0, f64::NAN, 1.0][group.rank()],
        );
        run.trainer.before_update(move |update| update.map_gradients(|_, _, own| own * factor));
        assert!(
            run.try_step().unwrap().skipped.unwrap().root_cause().contains("made a gradient NaN")
        );
    });
}
