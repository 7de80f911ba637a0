use std::any::Any;
use std::sync::Arc;

use burn::tensor::Device;
use burnring_core::{
    AnyTensor, CommError, CommResult, DeviceBuffer, DeviceMemory, ErrorKind, register_device_memory,
};
use burnring_cube::one_line;
use burnring_ir::TensorError;
use parking_lot::Mutex;

use crate::{Card, bucket};

static OPEN: Mutex<Vec<Arc<CardMemory>>> = Mutex::new(Vec::new());

/// Opens `card` for Burn, and makes its tensors be packed where they are.
pub fn open(card: &Card) -> CommResult<Device> {
    let (device, mut open) = (Device::cuda(card.index), OPEN.lock());
    if !open.iter().any(|memory| memory.device == device) {
        // Burn starts a card when it is first used, and panics if it cannot.
        TensorError::catching(|| device.sync().map_err(TensorError::new)).map_err(|error| {
            let message = format!("cannot open {}: {}", card.name, one_line(error));
            CommError::new(ErrorKind::Backend, message)
        })?;
        let memory = Arc::new(CardMemory { card: card.clone(), device: device.clone() });
        register_device_memory(memory.clone());
        open.push(memory);
    }
    Ok(device)
}

/// The card behind `device`, if [`open`] made it.
pub fn card_of(device: &Device) -> Option<Card> {
    OPEN.lock().iter().find(|memory| memory.handles(device)).map(|memory| memory.card.clone())
}

struct CardMemory {
    card: Card,
    device: Device,
}

impl DeviceMemory for CardMemory {
    fn handles(&self, device: &dyn Any) -> bool {
        burnring_cube::is_device(device, &self.device)
    }

    fn pack(&self, tensors: Vec<AnyTensor>) -> Result<Box<dyn DeviceBuffer>, TensorError> {
        let buffer = TensorError::catching(|| bucket::pack(tensors, &self.device));
        let name = format_args!("CUDA card {}", self.card.index);
        Ok(Box::new(buffer.map_err(|error| error.on_device(name))?))
    }
}
