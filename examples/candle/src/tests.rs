use super::*;

/// Candle cannot seed its CPU, and a test must not depend on luck.
fn parameters_of(rank: usize) -> [Var; 4] {
    let mut fixed = (1000 * rank..).map(|index| input(index) / 4.0);
    let parameters = random_parameters().unwrap();
    for parameter in &parameters {
        let values = fixed.by_ref().take(parameter.elem_count()).collect();
        parameter.set(&shaped_like(parameter, values).unwrap()).unwrap();
    }
    parameters
}

fn trained(group: &ProcessGroup) -> (Vec<f32>, Vec<f32>) {
    let parameters = parameters_of(group.rank());
    let losses = train(group, &parameters).unwrap();
    (losses, parameters.iter().flat_map(|parameter| values(parameter).unwrap()).collect())
}

#[test]
fn three_processes_learn_what_one_does() {
    burnring::testkit::on_processes(3, |group| {
        let (losses, weights) = trained(&group);
        assert!(losses[STEPS - 1] < losses[0] / 10.0, "{losses:?}");
        let everyones = group.all_gather(weights.clone()).unwrap();
        assert!(everyones.iter().all(|theirs| *theirs == weights), "{everyones:?}");

        let (lone_losses, lone_weights) = trained(&group.subgroup(&[group.rank()]).unwrap());
        for (three, one) in losses.iter().zip(lone_losses).chain(weights.iter().zip(lone_weights)) {
            assert!((three - one).abs() < 1e-4, "{three} on three ranks, but {one} on one");
        }
    });
}
