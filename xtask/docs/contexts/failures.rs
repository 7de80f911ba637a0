type Error = CommError;

let step: usize = given();
let load: fn(usize) -> std::io::Result<Vec<f32>> = given();
let gradient: fn(Vec<f32>) -> Vec<f32> = given();
let apply: fn(Vec<f32>) = given();
let work: fn(&ProcessGroup) -> CommResult<()> = given();
