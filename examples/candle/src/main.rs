//! Trains a candle model data-parallel. burnring sees only slices, so it needs none of its features.
//!
//! Start it with `burnring run -n 3 -- PROGRAM`, or on its own for a group of one.

use anyhow::{Context, Result};
use burnring::{ProcessGroup, ReduceOp};
use candle_core::backprop::GradStore;
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{Linear, Optimizer, SGD};

/// Samples in a step, over all ranks together.
const BATCH: usize = 64;
const STEPS: usize = 200;

fn main() -> Result<()> {
    let group = ProcessGroup::from_env()?;
    let losses = train(&group, &random_parameters()?)?;
    if group.rank() == 0 {
        let (first, last) = (losses[0], losses[STEPS - 1]);
        println!("on {} ranks the loss went from {first:.4} to {last:.4}", group.world_size());
    }
    Ok(())
}

/// The weight and the bias of each of two layers.
fn random_parameters() -> Result<[Var; 4]> {
    let random = |shape: &[usize]| Var::rand(-0.5f32, 0.5, shape, &Device::Cpu);
    Ok([random(&[16, 1])?, random(&[16])?, random(&[1, 16])?, random(&[1])?])
}

/// Fits y = x², and returns the loss of each step over all ranks.
fn train(group: &ProcessGroup, parameters: &[Var; 4]) -> Result<Vec<f32>> {
    for parameter in parameters {
        let first_ranks = group.broadcast(values(parameter)?, 0)?;
        parameter.set(&shaped_like(parameter, first_ranks)?)?;
    }
    let [weight1, bias1, weight2, bias2] = parameters.each_ref().map(|it| it.as_tensor().clone());
    let (hidden, output) = (Linear::new(weight1, Some(bias1)), Linear::new(weight2, Some(bias2)));
    let mut optimizer = SGD::new(parameters.to_vec(), 0.05)?;

    let mut losses = Vec::new();
    for step in 0..STEPS {
        let own_samples = (step * BATCH..(step + 1) * BATCH).skip(group.rank());
        let x: Vec<f32> = own_samples.step_by(group.world_size()).map(input).collect();
        let x = Tensor::new(x, &Device::Cpu)?.unsqueeze(1)?;
        let error = (output.forward(&hidden.forward(&x)?.tanh()?)? - x.sqr()?)?;
        // Divided by the whole batch, so that the ranks' shares add up even if they are unequal.
        let loss = (error.sqr()?.sum_all()? / BATCH as f64)?;

        let mut gradients = loss.backward()?;
        sum_over_ranks(group, parameters, &mut gradients)?;
        optimizer.step(&gradients)?;
        losses.push(loss.to_scalar()?);
    }
    Ok(group.all_reduce(losses, ReduceOp::Sum)?)
}

/// Sums all gradients in one call, which costs less than a call for each.
fn sum_over_ranks(
    group: &ProcessGroup,
    parameters: &[Var],
    gradients: &mut GradStore,
) -> Result<()> {
    let mut flat = Vec::new();
    for parameter in parameters {
        flat.extend(values(gradients.get(parameter).context("a parameter has no gradient")?)?);
    }
    group.all_reduce_in_place(&mut flat, ReduceOp::Sum)?;
    let mut sums = flat.into_iter();
    for parameter in parameters {
        let sum = sums.by_ref().take(parameter.elem_count()).collect();
        gradients.insert(parameter, shaped_like(parameter, sum)?);
    }
    Ok(())
}

/// The data set: points scattered between -2 and 2.
fn input(sample: usize) -> f32 {
    2.0 * (sample as f32).sin()
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

fn shaped_like(tensor: &Tensor, values: Vec<f32>) -> Result<Tensor> {
    Ok(Tensor::from_vec(values, tensor.shape(), tensor.device())?)
}

#[cfg(test)]
mod tests;
