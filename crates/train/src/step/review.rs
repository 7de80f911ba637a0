//! Shows the update to the program's hook, and has the ranks agree on what it made of it.

use burn::module::Module;
use burnring_core::{CommError, ErrorKind, RankList};
use burnring_ir::TensorError;

use super::StepState;
use super::check::Checked;
use crate::gradients::Gradients;
use crate::hook::Update;
use crate::outcome::{StepError, StepResult, agreed};
use crate::waits::timed;

pub(super) fn review<M: Module>(
    StepState { replica, parallelism, hook, needs, .. }: &mut StepState<M>,
    gradients: &mut Gradients,
    checked: &mut Checked,
) -> StepResult<()> {
    let Some(norm) = checked.norm.filter(|_| needs.hook) else { return Ok(()) };
    let whole = &parallelism.groups.whole;
    let mut update = Update {
        number: replica.progress.position + 1,
        loss: checked.loss,
        norm,
        means: &mut gradients.means,
        parameters: &replica.parameters,
        copies: &parallelism.copies,
        whole,
        is_changed: false,
        veto: None,
        failure: None,
    };
    let outcome = hook.as_mut().map_or(Ok(()), |hook| hook(&mut update));
    update.failure.take().map_or(Ok(()), Err)?;

    let own = (outcome.is_err(), update.veto.take(), update.is_changed);
    let all = timed(|| whole.all_gather_object_as("end_of_before_update", String::new(), &own))?;
    if all.iter().any(|(has_failed, ..)| *has_failed) {
        agreed(whole, outcome).map_err(|error| error.context("before_update"))?;
    }
    if let Some((reason, &rank)) =
        all.iter().zip(whole.job_ranks()).find_map(|(it, rank)| Some((it.1.as_ref()?, rank)))
    {
        let cause = TensorError::new(format!("before_update skips it: {reason}"));
        return Err(StepError::Skipped(cause.on_rank(rank)));
    }
    let (changing, others): (Vec<_>, Vec<_>) = (0..all.len()).partition(|&rank| all[rank].2);
    if changing.is_empty() {
        return Ok(());
    } else if !others.is_empty() {
        let message = format!(
            "before_update called `map_gradients` on {} but not on {}. Every rank must call it",
            RankList(&changing),
            RankList(&others)
        );
        return Err(CommError::new(ErrorKind::Mismatch, message).about(others).into());
    }

    let squares = update.squares(|_| true);
    let norm = timed(|| update.global_norm(&squares))?.map_err(StepError::Skipped)?;
    if !norm.is_finite() {
        return Err(StepError::Skipped(TensorError::new(
            "before_update made a gradient NaN or infinite",
        )));
    }
    checked.norm = Some(norm);
    Ok(replica.compare_gradients(whole, squares.map_err(StepError::Skipped)?)?)
}
