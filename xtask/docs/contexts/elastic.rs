#[derive(Module, Debug)]
struct Model {
    layer: Linear,
}

impl Model {
    fn new(_: &plan::Plan, _: &Device) -> CommResult<Self> {
        given()
    }
}
