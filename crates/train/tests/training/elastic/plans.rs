//! Jobs whose state is divided go on without a lost rank, from their replicas or else from a checkpoint.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::SeqCst;

use burn::Tensor;
use burn::module::{Param, ParamGroup};
use burn::optim::{AdamConfig, ModuleOptimizer, MuonConfig, SgdConfig};
use burn::tensor::DType;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::Checkpoints;
use burnring_train::sharding::Zero;
use burnring_train::{DistributedSampler, Trainer, TrainerOptions};
use serde::{Deserialize, Serialize};

use super::job::{Job, die, publish, shared, within_deadline};
use super::lossy::{self, LIMIT, SENT};
use crate::fixture::{Numbers, assert_close, device, loss, numbers};
use crate::planned::model::{Model, Texts, init, text};

const STEPS: u64 = 7;

#[derive(Clone, Copy, Default)]
struct Program {
    plan: &'static str,
    /// Whether it asks for ZeRO in the options, and builds its model once.
    is_plain_zero: bool,
    has_muon: bool,
    is_lossy: bool,
    /// What is wrong with the processes that join.
    defect: Option<Defect>,
    /// After how many steps it saves, in the background.
    period: Option<u64>,
    /// The step after which it evaluates.
    evaluation: Option<u64>,
    /// The step after which it waits until a process asks to join.
    arrival: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    OtherData,
    NoModel,
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// In the forward pass of this step.
    During(u64),
    After(u64),
    Evaluating,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Record {
    /// The number of each step, and of the ranks that trained after it.
    steps: Vec<(u64, usize)>,
    /// The losses, and then the logits of the final weights and of their moving average.
    results: Vec<f64>,
}

impl Program {
    fn of(plan: &'static str) -> Self {
        Self { plan, ..Self::default() }
    }

    fn optimizer(self) -> ModuleOptimizer {
        // Some gradients are nothing but rounding, which a small epsilon would turn into whole steps.
        let adam = AdamConfig::new().with_epsilon(1e-2).init();
        let matrices = ParamGroup::from_any_predicates(vec!["up.weight"]);
        if self.has_muon {
            adam.with_group(matrices, MuonConfig::new().build(), None)
        } else {
            adam
        }
    }

    fn train(self, group: &ProcessGroup, mut interfere: impl FnMut(Moment)) -> CommResult<Record> {
        let (options, optimizer) = (TrainerOptions::default().ema(0.5), self.optimizer());
        let defect = self.defect.filter(|_| group.is_newcomer());
        let mut trainer = if self.is_plain_zero {
            let model = Model::new(&init(group, "ddp"))?;
            Trainer::with_options(group, model, optimizer, 0.02, options.zero(Zero::Gradients))?
        } else {
            let build = move |plan: &_, _: &_| match defect {
                Some(Defect::NoModel) => {
                    Err(CommError::new(ErrorKind::Storage, "its weights are missing"))
                }
                _ => Model::new(plan),
            };
            Trainer::build(group, &self.plan.parse()?, &device(), build, optimizer, 0.02, options)?
        };
        let mut batches = DistributedSampler::new(
            Numbers(23 + usize::from(defect.is_some())),
            Texts,
            &device(),
            5,
        )
        .training(5)
        .steps(STEPS);
        let checkpoints =
            |period| Checkpoints::new(shared("checkpoints")).every(period).in_background(true);
        let (mut checkpoints, mut record) = (self.period.map(checkpoints), Record::default());
        loop {
            let number = batches.position() + 1;
            let forward = |model: &Model, text: &_| {
                interfere(Moment::During(number));
                model.forward(text)
            };
            let Some(step) = trainer.step_planned(&mut batches, forward, Model::loss)? else {
                break;
            };
            record.steps.push((step.number, trainer.group().world_size()));
            interfere(Moment::After(step.number));
            checkpoints.as_mut().map(|it| it.save_if_due(&mut trainer)).transpose()?;
            if self.arrival == Some(step.number) {
                await_newcomer(trainer.group());
            }
            if self.evaluation == Some(step.number) {
                trainer.together(|trainer| {
                    interfere(Moment::Evaluating);
                    results(trainer)
                })?;
            }
        }
        Ok(Record { results: trainer.together(results)?, ..record })
    }

    /// `interfere` gets each process's name and moments.
    fn start(
        self,
        ranks: usize,
        min_ranks: usize,
        mut interfere: impl FnMut(usize, Moment),
    ) -> Run {
        let job = Job::start(ranks, Some(min_ranks), |name, settings| {
            let settings = if self.is_lossy { lossy::choose(settings) } else { settings };
            let group = ProcessGroup::with_settings(&settings).unwrap();
            let outcome = self.train(&group, |moment| interfere(name, moment));
            let outcome = outcome.map_err(|error| error.to_string());
            publish(&name.to_string(), serde_json::to_string(&outcome).unwrap());
        });
        Run { program: self, job }
    }

    /// Each of `victims` dies at its moment.
    fn with_deaths(self, ranks: usize, min_ranks: usize, victims: &[(usize, Moment)]) -> Run {
        self.start(ranks, min_ranks, |name, moment| _ = victims.contains(&(name, moment)).then(die))
    }
}

fn await_newcomer(group: &ProcessGroup) {
    within_deadline(|| {
        group.all_gather_object(&group.newcomers()).unwrap().contains(&1).then_some(())
    });
}

fn results(trainer: &Trainer<Model>) -> CommResult<Vec<f64>> {
    let logits = |model: &Model| Ok(model.all_logits(&text(&[1])));
    Ok([trainer.losses().to_vec(), trainer.evaluate(logits)?, trainer.evaluate_ema(logits)?]
        .concat())
}

struct Run {
    program: Program,
    job: Job,
}

impl Run {
    fn outcome(&mut self, name: usize) -> Result<Record, String> {
        assert!(self.job.wait(name).success(), "process {name}");
        serde_json::from_str(&self.job.read(&name.to_string())).unwrap()
    }

    /// Checks that `name` ends with the results of one undisturbed process, and returns its steps.
    #[track_caller]
    fn finishes(&mut self, name: usize) -> Vec<(u64, usize)> {
        let alone = Program { has_muon: self.program.has_muon, ..Program::of("ddp") };
        let expected = on_threads(1, |group| alone.train(&group, |_| ())).remove(0).unwrap();
        let record = self.outcome(name).unwrap();
        assert_close(&record.results, &expected.results, 2e-4);
        record.steps
    }

    #[track_caller]
    fn fails(&mut self, name: usize, words: &str) {
        let error = self.outcome(name).unwrap_err();
        assert!(error.contains(words), "{error}");
    }

    /// Starts a process once `name` has died.
    fn replace(&mut self, name: usize) {
        self.job.wait(name);
        self.job.add();
    }
}

/// The steps of these `ranges`, each with its number of ranks.
fn steps<const N: usize>(ranges: [(RangeInclusive<u64>, usize); N]) -> Vec<(u64, usize)> {
    ranges.into_iter().flat_map(|(numbers, ranks)| numbers.map(move |it| (it, ranks))).collect()
}

const SPARE: &str = "this one was a spare";

#[test]
fn a_lost_rank_costs_its_replica_and_the_other_goes_on() {
    let mut run = Program::of("fsdp=2").with_deaths(4, 2, &[(0, Moment::During(4))]);
    for name in [2, 3] {
        assert_eq!(run.finishes(name), steps([(1..=3, 4), (4..=STEPS, 2)]));
    }
    run.fails(1, SPARE);
}

fn a_newcomer_completes_a_replica(program: Program, ranks: usize) {
    let mut run = program.with_deaths(ranks, ranks, &[(1, Moment::During(4))]);
    run.replace(1);
    assert_eq!(run.finishes(ranks), steps([(4..=STEPS, ranks)]));
    assert_eq!(run.finishes(0), steps([(1..=STEPS, ranks)]));
}

#[test]
fn a_newcomer_takes_its_rows_of_the_optimizer_from_a_peer() {
    a_newcomer_completes_a_replica(Program::of("zero=2"), 4);
}

#[test]
fn a_newcomer_takes_its_shards_and_the_matrices_that_it_owns_from_a_peer() {
    a_newcomer_completes_a_replica(Program { has_muon: true, ..Program::of("fsdp=2") }, 4);
}

#[test]
fn a_newcomer_takes_its_piece_of_its_stage_from_a_peer() {
    a_newcomer_completes_a_replica(Program::of("tensor=2,pipeline=2,micro_batches=2"), 8);
}

#[test]
fn the_ranks_of_a_ring_are_each_other_s_replicas() {
    let mut run = Program::of("ring").with_deaths(3, 1, &[(2, Moment::During(3))]);
    assert_eq!(run.finishes(1), steps([(1..=2, 3), (3..=STEPS, 2)]));
}

#[test]
fn a_spare_from_the_start_takes_over_a_stage() {
    let mut run = Program::of("pipeline=2").with_deaths(5, 2, &[(3, Moment::During(3))]);
    assert_eq!(run.finishes(4), steps([(3..=STEPS, 4)]));
}

#[test]
fn the_survivors_of_two_replicas_make_up_one() {
    let mut run =
        Program::of("tensor=2").with_deaths(4, 2, &[(0, Moment::After(2)), (3, Moment::After(2))]);
    for name in [1, 2] {
        assert_eq!(run.finishes(name).last(), Some(&(STEPS, 2)));
    }
}

/// Process 1 misses the last byte that process 0 sends it in step 7, which is of the barrier that commits the step.
#[test]
fn a_rank_that_has_not_heard_of_a_commit_keeps_the_step_that_others_have_returned() {
    let mut sent_before = 0;
    let mut run =
        Program { is_lossy: true, ..Program::of("fsdp=2") }.start(4, 1, |name, moment| {
            match (name, moment) {
                (0, Moment::After(7)) => {
                    within_deadline(|| shared("ahead").exists().then_some(()));
                    die();
                }
                (0, Moment::After(step)) => {
                    let sent = SENT.load(SeqCst);
                    (step == 6).then(|| LIMIT.store(2 * sent - sent_before - 1, SeqCst));
                    sent_before = sent;
                }
                (2, Moment::After(7)) => publish("ahead", ""),
                (1, Moment::After(7)) => publish("behind", shared("ahead").exists()),
                _ => {}
            }
        });
    assert_eq!(run.finishes(2), steps([(1..=STEPS, 4)]));
    assert_eq!(run.job.read("behind"), "true");
    run.fails(1, SPARE);
}

fn goes_back_to_its_checkpoint(program: Program) {
    let mut run =
        Program { period: Some(2), ..program }.with_deaths(3, 2, &[(0, Moment::During(6))]);
    assert_eq!(run.finishes(2), steps([(1..=5, 3), (5..=STEPS, 2)]));
    assert!(run.job.read("1.output").contains("goes back from step 5 to step 4"));
}

#[test]
fn with_no_replica_fsdp_goes_back_to_its_checkpoint_on_the_ranks_that_are_left() {
    goes_back_to_its_checkpoint(Program::of("fsdp"));
}

#[test]
fn so_does_a_pipeline_with_other_layers_on_each_stage() {
    goes_back_to_its_checkpoint(Program::of("pipeline"));
}

#[test]
fn so_does_zero_in_a_program_that_builds_its_model_once() {
    goes_back_to_its_checkpoint(Program { is_plain_zero: true, ..Program::default() });
}

#[test]
fn a_loss_in_a_save_that_is_due_is_left_to_the_next_step() {
    let program = Program { period: Some(2), ..Program::of("fsdp") };
    let mut run = program.start(3, 2, |name, moment| match (name, moment) {
        (0, Moment::After(4)) => {
            within_deadline(|| {
                (shared("1 has 4").exists() && shared("2 has 4").exists()).then_some(())
            });
            die();
        }
        (_, Moment::After(4)) => publish(&format!("{name} has 4"), ""),
        _ => {}
    });
    assert_eq!(run.finishes(2), steps([(1..=4, 3), (3..=STEPS, 2)]));
}

/// Two ranks under FSDP, which a third joins for step 4.
fn joined_by_a_third(defect: Option<Defect>) -> Run {
    let program = Program { arrival: Some(2), defect, ..Program::of("fsdp") };
    let mut run = program
        .start(2, 2, |_, moment| _ = (moment == Moment::After(2)).then(|| publish("started", "")));
    run.job.read("started");
    run.job.add();
    run
}

#[test]
fn shards_are_dealt_anew_when_a_rank_joins() {
    assert_eq!(joined_by_a_third(None).finishes(2), steps([(4..=STEPS, 3)]));
}

fn leaves_and_costs_nothing(defect: Defect, words: &str) {
    let mut run = joined_by_a_third(Some(defect));
    run.fails(2, words);
    assert_eq!(run.finishes(0), steps([(1..=STEPS, 2)]));
}

#[test]
fn a_newcomer_with_other_data_takes_no_shard_with_it() {
    leaves_and_costs_nothing(Defect::OtherData, "the dataset's length");
}

#[test]
fn a_newcomer_that_cannot_build_its_model_does_not_end_the_job() {
    leaves_and_costs_nothing(Defect::NoModel, "its weights are missing");
}

/// The trainer tries the optimizer on a model with `f64` weights, which must not meet the rows that it has been sent.
#[test]
fn a_newcomer_under_zero_may_have_f64_weights_that_need_no_state() {
    let mut job = Job::start(2, Some(2), |name, settings| {
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let wide: Param<Tensor<1>> = Param::from_tensor(Tensor::ones([2], (&device(), DType::F64)));
        let plain = ParamGroup::from_ids(vec![wide.id]);
        let optimizer = AdamConfig::new().init().with_group(plain, SgdConfig::new().build(), None);
        let narrow: Param<Tensor<2>> = Param::from_tensor(Tensor::ones([6, 2], &device()));
        let options = TrainerOptions::default().zero(Zero::Gradients);
        let mut trainer =
            Trainer::with_options(&group, (narrow, wide), optimizer, 0.1, options).unwrap();
        let mut batches = numbers(24, 6).training(0);
        while let Some(step) =
            trainer.step(&mut batches, |model, _| loss(model.0.val().flatten(0, 1))).unwrap()
        {
            if step.number == 1 {
                publish("started", "");
                await_newcomer(trainer.group());
            }
        }
        publish(&name.to_string(), trainer.group().world_size());
    });
    job.read("started");
    job.add();
    assert!(job.wait(2).success());
    assert_eq!(job.read("2"), "3");
}

#[test]
fn a_loss_before_the_first_update_needs_no_checkpoint() {
    let mut run = Program::of("fsdp").with_deaths(3, 1, &[(0, Moment::During(1))]);
    assert_eq!(run.finishes(1), steps([(1..=STEPS, 2)]));
}

#[test]
fn with_neither_a_replica_nor_a_checkpoint_all_are_told() {
    let mut run = Program::of("fsdp").with_deaths(3, 1, &[(1, Moment::During(2))]);
    [0, 2].into_iter().for_each(|name| run.fails(name, "has no checkpoint yet"));
}

#[test]
fn work_between_steps_is_done_again_by_the_replica_that_is_whole() {
    let program = Program { evaluation: Some(3), ..Program::of("fsdp=2") };
    let mut run = program.with_deaths(4, 2, &[(3, Moment::Evaluating)]);
    assert_eq!(run.finishes(0), steps([(1..=3, 4), (4..=STEPS, 2)]));
    run.fails(2, "this rank is a spare");
}

#[test]
fn work_between_steps_never_sees_an_older_model() {
    let program = Program { evaluation: Some(3), period: Some(2), ..Program::of("fsdp") };
    let mut run = program.with_deaths(3, 2, &[(2, Moment::Evaluating)]);
    [0, 1].into_iter().for_each(|name| run.fails(name, "The next step goes back"));
}
