#![allow(unsafe_code)]

use burnring_core::{CommError, CommResult, ErrorKind};
use cudarc::driver::result::{DriverError, device};
use cudarc::driver::sys::{self, CUdevice_attribute};

/// What the driver says of a card.
#[derive(Clone, Debug)]
pub struct Card {
    /// Its place among the cards that `CUDA_VISIBLE_DEVICES` leaves.
    pub index: usize,
    /// The model's name.
    pub name: String,
    /// The latest CUDA that the driver supports, such as `CUDA 12.8`.
    pub driver: String,
    /// Such as `0000:01:00.0`.
    pub pci_address: String,
    /// The size of its memory.
    pub memory_bytes: u64,
}

/// Lists the visible cards in CUDA's order, without opening any. With none, the error says why.
pub fn cards() -> CommResult<Vec<Card>> {
    // This starts the driver, for lack of which cudarc would panic.
    let count = crate::card_count()?;
    (0..count).map(describe).collect::<Result<_, _>>().map_err(|error| {
        CommError::new(ErrorKind::Backend, format!("cannot list the CUDA cards: {error}"))
    })
}

fn describe(index: usize) -> Result<Card, DriverError> {
    use CUdevice_attribute::*;
    let (card, mut version) = (device::get(index as _)?, 0);
    // SAFETY: The driver has just given us the card, and each call only writes its answer.
    let (domain, bus, slot, memory_bytes) = unsafe {
        sys::cuDriverGetVersion(&mut version).result()?;
        (
            device::get_attribute(card, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            device::get_attribute(card, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            device::get_attribute(card, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            device::total_mem(card)? as u64,
        )
    };
    Ok(Card {
        index,
        name: device::get_name(card)?,
        driver: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        pci_address: format!("{domain:04x}:{bus:02x}:{slot:02x}.0"),
        memory_bytes,
    })
}
