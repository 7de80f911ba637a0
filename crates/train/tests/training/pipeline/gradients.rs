use burn::module::{Module, Param};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::TrainerOptions;

use super::model::{Lm, Stage, Text};
use crate::fixture::{RATE, Reference, assert_close, numbers, rows, sgd, values};

fn start(group: &ProcessGroup, whole: impl Fn() -> Lm) -> (Stage, Reference<Lm>) {
    let stage = Stage::new(group, group.world_size(), whole(), sgd(), TrainerOptions::default());
    (stage, Reference { model: whole(), optimizer: sgd() })
}

#[track_caller]
fn assert_same_step(stage: &mut Stage, reference: &mut Reference<Lm>, texts: Vec<Text>) {
    let counted = |text: &Text| text.tokens.len() - text.padding;
    let step = stage.step(texts.clone());
    assert_eq!(step.samples, texts.iter().map(counted).sum::<usize>() as u64);
    let loss = reference.step(texts.into_iter().filter(|text| counted(text) > 0), Lm::terms);
    assert_close(&[step.loss], &[loss], 2e-6);
    stage.assert_holds_its_part_of(&reference.model);
}

#[track_caller]
fn assert_tied(group: &ProcessGroup, stage: &Stage) {
    let own = values(&stage.trainer.model().embedding);
    let mut all = group.all_gather_object(&own).unwrap();
    all.retain(|embedding| !embedding.is_empty());
    assert!(all.iter().all(|embedding| *embedding == all[0]), "{all:?}");
}

#[test]
fn any_number_of_unequal_micro_batches_gives_the_gradient_of_one_process() {
    for stages in 1..=4 {
        on_threads(stages, |group| {
            let (mut stage, mut reference) = start(&group, || Lm::whole(5));
            for (step, count) in [1, 7, 2, 4, 3].into_iter().enumerate() {
                assert_same_step(&mut stage, &mut reference, Text::several(count, step));
            }
            assert_tied(&group, &stage);
        });
    }
}

#[test]
fn a_micro_batch_of_padding_alone_is_left_out() {
    on_threads(3, |group| {
        let (mut stage, mut reference) = start(&group, || Lm::whole(3));
        for padded in 0..3 {
            let mut texts = Text::several(3, padded);
            texts[padded].padding = texts[padded].tokens.len();
            assert_same_step(&mut stage, &mut reference, texts);
        }
        for nothing in [vec![], vec![Text { tokens: vec![1], padding: 1 }]] {
            assert!(stage.step(nothing).skipped.unwrap().to_string().contains("any samples"));
        }
        stage.assert_holds_its_part_of(&reference.model);
    });
}

#[test]
fn a_stage_with_no_layers_passes_activations_and_gradients_on() {
    on_threads(4, |group| {
        let (mut stage, mut reference) = start(&group, || Lm::whole(1));
        assert_eq!(stage.trainer.model().num_params() == 0, group.rank() == 2);
        assert_same_step(&mut stage, &mut reference, Text::several(3, 0));
    });
}

#[test]
fn the_width_may_change_from_stage_to_stage() {
    let whole = || {
        let mut whole = Lm::whole(3);
        for (layer, [inputs, outputs]) in whole.layers.iter_mut().zip([[3, 9], [9, 1], [1, 3]]) {
            let weight = rows(inputs..inputs + inputs * outputs / 3).reshape([inputs, outputs]);
            *layer = Some(burn::nn::Linear { weight: Param::from_tensor(weight), bias: None });
        }
        whole
    };
    on_threads(3, |group| {
        let (mut stage, mut reference) = start(&group, whole);
        assert_same_step(&mut stage, &mut reference, Text::several(4, 0));
    });
}

#[test]
fn the_tied_weight_starts_from_the_first_stages_value() {
    on_threads(3, |group| {
        let mut own = Lm::whole(3);
        own.embedding = own.embedding.map(|it| it.map(|it| it + group.rank() as f32));
        own.embedding = own.embedding.map(|it| Param::from_tensor(it.val().detach()));
        let stage = Stage::new(&group, 3, own, sgd(), TrainerOptions::default());
        stage.assert_holds_its_part_of(&Lm::whole(3));
    });
}

#[test]
fn stages_before_the_first_trained_weight_record_no_graph() {
    let whole = || {
        let mut whole = Lm::whole(3);
        whole.embedding = whole.embedding.no_grad();
        whole.layers[0] = whole.layers[0].take().no_grad();
        whole
    };
    on_threads(3, |group| {
        let (Stage { pipeline, mut trainer }, mut reference) = start(&group, whole);
        let hidden = |model: &Lm, text: &Text, input: Option<Tensor<2>>| {
            assert_eq!(input.as_ref().is_some_and(Tensor::is_tracked), pipeline.is_last());
            model.hidden(text, input)
        };
        let batch = [Handle::Existing(Text::several(3, 0))];
        trainer.step_pipelined_on(&pipeline, batch, |texts| texts, hidden, Lm::loss).unwrap();
        reference.step(Text::several(3, 0), Lm::terms);
        Stage { pipeline, trainer }.assert_holds_its_part_of(&reference.model);
    });
}

#[test]
fn batches_accumulate_and_a_pipeline_that_has_run_out_takes_part() {
    on_threads(4, |group| {
        let mut stage = Stage::new(&group, 2, Lm::whole(3), sgd(), TrainerOptions::default());
        let mut reference = Reference { model: Lm::whole(3), optimizer: sgd() };
        let batches = [Text::several(3, 0), Text::several(1, 1), Text::several(2, 2)];
        for split in [1, 3] {
            let own = if group.rank() < 2 { &batches[..split] } else { &batches[split..] };
            let step = stage.try_step(own.iter().cloned().map(Handle::Existing)).unwrap().unwrap();
            assert_close(&[step.loss], &[reference.step(batches.concat(), Lm::terms)], 2e-6);
            stage.assert_holds_its_part_of(&reference.model);
        }
        assert!(stage.try_step([]).unwrap().is_none());
    });
}

#[test]
fn two_pipelines_of_processes_clip_by_the_norm_of_the_whole_model() {
    const MAX_NORM: f64 = 0.05;
    // With an epsilon near the gradients' size, Adam's steps depend on their scale.
    let adam = || AdamConfig::new().with_epsilon(0.01).init();
    let split = |samples: Vec<usize>| {
        let texts = samples.chunks(2).map(|tokens| Text { tokens: tokens.to_vec(), padding: 0 });
        texts.collect()
    };
    on_processes(4, |group| {
        let options = TrainerOptions::default().clip_norm(MAX_NORM);
        let mut stage = Stage::new(&group, 2, Lm::whole(3), adam(), options);
        let (mut whole, mut optimizer) = (Lm::whole(3), adam());
        // Each step is an epoch, whose order does not change the gradient.
        let mut batches = numbers(11, 11).training(1).steps(3);
        let terms = |whole: &Lm| whole.terms(Text { tokens: (0..11).collect(), padding: 0 });

        for _ in 0..3 {
            let Stage { pipeline, trainer } = &mut stage;
            let step = trainer.step_pipelined(pipeline, &mut batches, split, Lm::hidden, Lm::loss);
            let step = step.unwrap().unwrap();

            let gradients = |loss: Tensor<1>| GradientsParams::from_grads(loss.backward(), &whole);
            let moved = sgd().step(1.0, whole.clone(), gradients(terms(&whole).mean()));
            let changes = values(&moved).into_iter().zip(values(&whole)).map(|(a, b)| a - b);
            let norm = changes.map(|change| change * change).sum::<f64>().sqrt();
            assert!(norm > 2.0 * MAX_NORM);
            let expected = [terms(&whole).mean().into_scalar(), norm];
            assert_close(&[step.loss, step.gradient_norm.unwrap()], &expected, 2e-6);

            let clipped = gradients(terms(&whole).mean() * (MAX_NORM / norm));
            whole = optimizer.step(RATE, whole, clipped);
            stage.assert_holds_its_part_of(&whole);
        }
        assert_tied(&group, &stage);
    });
}
