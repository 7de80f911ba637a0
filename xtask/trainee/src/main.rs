//! The training process that `cargo xtask chaos` kills, stops and cuts off.

mod model;
mod protocol;

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use burn::tensor::Device;
use burnring::checkpoint::Checkpoints;
use burnring::plan::{Plan, PlanConfig};
use burnring::train::{DistributedSampler, PREEMPTED_EXIT_CODE, Trainer, TrainerOptions};
use burnring::{CommResult, ErrorKind, Mesh, ProcessGroup, ReduceOp};

use model::{BATCH, BATCHES_PER_STEP, Indices, Model};
use protocol::{Event, Failure, Orders, Sabotage, Step, Task};

const STEPS_BETWEEN_SAVES: u64 = 50;

/// The [`Step::layout`], and what this process enters in the books.
static BUILT: Mutex<(u64, f64)> = Mutex::new((0, 0.0));

fn main() -> ExitCode {
    let orders = std::env::args().nth(1).and_then(|text| serde_json::from_str(&text).ok());
    let Some::<Orders>(orders) = orders else {
        eprintln!("this program is for `cargo xtask chaos` to start");
        return ExitCode::FAILURE;
    };
    // The input closes when the harness ends, however it does.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });

    // The error is told while the group is still held, so that leaving is no part of its time.
    let group = ProcessGroup::from_env();
    let outcome = group.as_ref().map_err(Clone::clone).and_then(|group| match orders.task {
        Task::Disagree(rounds) => disagree(group, rounds),
        _ => train(group, orders),
    });
    outcome.unwrap_or_else(|error| {
        let (kind, ranks) = (format!("{:?}", error.kind()), error.ranks().to_vec());
        let message = error.to_string();
        tell(&Event::Failed(Failure { at: SystemTime::now(), kind, ranks, message }));
        ExitCode::FAILURE
    })
}

fn train(
    group: &ProcessGroup,
    Orders { name, task, plan, checkpoints, sabotage }: Orders,
) -> CommResult<ExitCode> {
    tell(&Event::Joined);
    let (device, is_rebuilt) = (Device::flex().autodiff(), checkpoints.is_some());
    let built = || BUILT.lock().expect("no thread panics with it");
    let build = move |plan: &Plan, device: &Device| {
        let (mut layout, mut signature) = (built().0, (name as f64 + 1.0).sin());
        if is_rebuilt {
            layout = plan.group().all_reduce(vec![layout], ReduceOp::Max)?[0] + 1;
            // Ranks that share a batch must have one loss.
            signature = plan.group().all_reduce(vec![signature], ReduceOp::Sum)?[0];
        }
        *built() = (layout, signature);
        Model::new(plan, device)
    };
    // The trainer would refuse a newcomer whose optimizer differed by more than rounding.
    let momentum = if sabotage == Some(Sabotage::Weights) { 0.900_000_3 } else { 0.9 };
    let (optimizer, schedule) = Model::optimizer(momentum);
    let data = Indices { shift: usize::from(sabotage == Some(Sabotage::Samples)) };
    let steps = if let Task::Replay(steps) | Task::Toil(steps) = task { steps } else { u64::MAX };
    let sampler = DistributedSampler::new(data, data, &device, BATCH);
    let mut batches = sampler.training(1).accumulate(BATCHES_PER_STEP).steps(steps);
    let options = TrainerOptions::default().bucket_bytes(1).stop_on_signal(Duration::from_secs(20));
    let plan = plan.parse::<PlanConfig>()?;
    let mut trainer = Trainer::build(group, &plan, &device, build, optimizer, schedule, options)?;
    let mut checkpoints =
        checkpoints.map(|it| Checkpoints::new(it).every(STEPS_BETWEEN_SAVES).keep(2));
    if let (Some(checkpoints), false) = (&mut checkpoints, trainer.is_newcomer()) {
        checkpoints.save(&mut trainer)?;
    }

    let forward = |model: &Model, samples: &Vec<usize>| {
        let start = Instant::now();
        match task {
            _ if sabotage == Some(Sabotage::Hang) => std::thread::sleep(Duration::MAX),
            Task::Toil(_) => while start.elapsed() < Duration::from_millis(600) {},
            _ => {}
        }
        model.forward(samples)
    };
    let loss =
        |model: &Model, samples: Vec<usize>, outputs| model.loss(&samples, outputs, built().1);
    while let Some(step) = trainer.step_planned(&mut batches, forward, loss)? {
        let axes = trainer.plan().and_then(Plan::mesh).into_iter().flat_map(Mesh::axes);
        let dividing = axes.filter(|(name, _)| *name != "data");
        let (samples, roll) = trainer.model().read_books();
        tell(&Event::Step(Step {
            at: SystemTime::now(),
            number: step.number,
            rank: trainer.group().rank(),
            ranks: trainer.group().world_size(),
            layout: built().0,
            part: dividing.fold(0, |part, (_, axis)| part * axis.world_size() + axis.rank()),
            loss: step.skipped.is_none().then_some(step.loss),
            weights: trainer.weight_digest()?,
            samples,
            roll,
        }));
        checkpoints.as_mut().map(|it| it.save_if_due(&mut trainer)).transpose()?;
    }
    Ok(if trainer.is_preempted() { PREEMPTED_EXIT_CODE.into() } else { ExitCode::SUCCESS })
}

/// Each rank in turn passes another length, or makes another call.
fn disagree(group: &ProcessGroup, rounds: u64) -> CommResult<ExitCode> {
    for round in 0..rounds {
        group.barrier()?;
        let is_odd_one = round as usize / 3 % group.world_size() == group.rank();
        let called = SystemTime::now();
        let outcome = match (is_odd_one, round % 3) {
            (false, _) => group.all_reduce(vec![1f32; 1000], ReduceOp::Sum).map(drop),
            (true, 0) => group.all_reduce(vec![1f32; 1 << 20], ReduceOp::Sum).map(drop),
            (true, 1) => group.broadcast(vec![1f32; 1000], 0).map(drop),
            (true, _) => group.barrier(),
        };
        let returned = SystemTime::now();
        match outcome {
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                tell(&Event::Mismatch { round, called, returned });
            }
            outcome => outcome?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn tell(event: &Event) {
    println!("{}", serde_json::to_string(event).expect("an event is plain data"));
}
