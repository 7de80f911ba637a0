struct LineBatcher;

impl Batcher<String, Tensor<2>> for LineBatcher {
    fn batch(&self, _: Vec<String>, _: &Device) -> Tensor<2> {
        given()
    }
}

let line_batcher = LineBatcher;
let plan: plan::Plan = given();
let norm: LayerNorm = given();
let (critic, generator): (Linear, Linear) = given();
let (critic_optimizer, generator_optimizer): (ModuleOptimizer, ModuleOptimizer) = given();
let (has_plateaued, validation_loss): (bool, f64) = given();
