//! Sums an array that is on each rank's card, over whatever the settings choose.

use std::error::Error;

use burnring::extend::device_memory_for;
use burnring::{ProcessGroup, ReduceOp, TensorData};
use custom_backend::{Array, open_card};

fn main() -> Result<(), Box<dyn Error>> {
    custom_backend::register()?;
    let group = ProcessGroup::from_env()?;
    let card = open_card();

    let array = card.upload(&TensorData::from([1.0, group.rank() as f32]));
    let memory = device_memory_for(&card).ok_or("the card has no device memory")?;
    let packed = group.all_reduce_packed(memory.pack(vec![Box::new(array)])?, ReduceOp::Sum)?;

    let backend = group.backend_name();
    let transport = group.transport_to((group.rank() + 1) % group.world_size()).unwrap_or("none");
    println!("backend {backend}, transport {transport}, {} bytes downloaded", card.downloaded());
    for sum in packed.unpack()? {
        let sum = sum.downcast_ref::<Array>().ok_or("the sum is not on the card")?;
        println!("sum {:?}", sum.download()?.iter::<f32>().collect::<Vec<_>>());
    }
    Ok(())
}
