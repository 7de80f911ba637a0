//! Under DiLoCo, replicas come and go, and a signal stops all of them after the same step.

use std::time::Duration;

use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_train::{Diloco, DistributedSampler, Trainer, TrainerOptions};
use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGTERM;

use super::job::{Job, die, publish, raise, shared, within_deadline};
use crate::fixture::{Numbers, device};
use crate::planned::model::{Model, Text, Texts, optimizer, text, untrained_loss};

const STEPS: u64 = 16;
const SEQUENCES: usize = 12;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    last_step: u64,
    ranks: usize,
    losses: Vec<f64>,
    logits: Vec<f64>,
    /// That of the last weights, on all the data.
    loss: f64,
}

fn job(
    plan: &str,
    (ranks, min_ranks): (usize, usize),
    mut after_step: impl FnMut(usize, u64),
) -> Job {
    Job::start(ranks, Some(min_ranks), |name, settings| {
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let record = train(&group, plan, |step| after_step(name, step)).unwrap();
        publish(&name.to_string(), serde_json::to_string(&record).unwrap());
    })
}

fn train(group: &ProcessGroup, plan: &str, mut after_step: impl FnMut(u64)) -> CommResult<Record> {
    let diloco = Diloco::every(4).fragments(2).overlap(1).bits(4).outer_sgd(0.7, 0.5);
    let options = TrainerOptions::default().diloco(diloco).stop_on_signal(Duration::from_secs(600));
    let build = |plan: &_, _: &_| Model::new(plan);
    let mut trainer =
        Trainer::build(group, &plan.parse()?, &device(), build, optimizer(), 0.02, options)?;
    let mut batches =
        DistributedSampler::new(Numbers(SEQUENCES), Texts, &device(), 6).training(5).steps(STEPS);
    while let Some(step) = trainer.step_planned(&mut batches, Model::forward, Model::loss)? {
        after_step(step.number);
    }
    trainer.together(|trainer| {
        let logits = trainer.evaluate(|model| Ok(model.all_logits(&text(&[1]))))?;
        let loss = trainer.evaluate(|model| Ok(model.mean_loss(all_data())))?;
        let (ranks, losses) = (trainer.group().world_size(), trainer.losses().to_vec());
        CommResult::Ok(Record { last_step: batches.position(), ranks, losses, logits, loss })
    })
}

fn all_data() -> Text {
    text(&Vec::from_iter(0..SEQUENCES))
}

/// The record that all of `names` end with.
fn common_record(job: &mut Job, names: &[usize]) -> Record {
    let mut record = |&name: &usize| {
        assert!(job.wait(name).success(), "process {name}");
        serde_json::from_str::<Record>(&job.read(&name.to_string())).unwrap()
    };
    let first = record(&names[0]);
    names[1..].iter().for_each(|name| assert_eq!(record(name), first));
    first
}

/// The steps' losses cannot show it: before a regrouping they are those of whichever replica was furthest.
#[track_caller]
fn assert_learned(Record { last_step, losses, loss, .. }: &Record) {
    assert_eq!((*last_step, losses.len() as u64), (STEPS, STEPS));
    assert!(losses.iter().all(|loss| loss.is_finite()), "{losses:?}");
    let untrained = untrained_loss(all_data());
    assert!(*loss < 0.9 * untrained, "from {untrained} to {loss}");
}

#[test]
fn a_replica_that_is_behind_at_a_loss_skips_to_the_furthest() {
    // Process 2 sends the fragment of step 6, and is then held until the others have taken it in.
    let mut job = job("ddp", (3, 1), |name, step| match (name, step) {
        (0, 9) => publish("ahead", ""),
        (1, 9) => {
            within_deadline(|| shared("ahead").exists().then_some(()));
            die();
        }
        (2, 7) => _ = within_deadline(|| shared("dead").exists().then_some(())),
        _ => {}
    });
    job.wait(1);
    std::fs::write(job.path("dead"), "").unwrap();
    let record = common_record(&mut job, &[0, 2]);
    assert_learned(&record);
    assert_eq!(record.ranks, 2);
}

#[test]
fn a_newcomer_completes_a_sharded_replica() {
    let mut job = job("fsdp=2", (4, 4), |name, step| _ = ((name, step) == (0, 7)).then(die));
    job.wait(0);
    job.add();
    let record = common_record(&mut job, &[1, 2, 3, 4]);
    assert_learned(&record);
    assert_eq!(record.ranks, 4);
}

#[test]
fn a_signal_to_one_replica_stops_all_when_the_next_fragment_has_arrived() {
    let mut job =
        job("ddp", (3, 3), |name, step| _ = ((name, step) == (1, 4)).then(|| raise(SIGTERM)));
    assert_eq!(common_record(&mut job, &[0, 1, 2]).last_step, 7);
}
