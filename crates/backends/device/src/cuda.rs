//! The cards that CUDA reaches.

use burn_tensor::Device;
use burnring_core::CommResult;
use burnring_cuda::Card;

use crate::adapter::NVIDIA;
use crate::{Adapter, Description, Kind};

pub(crate) fn adapters() -> Vec<Adapter> {
    burnring_cuda::cards().unwrap_or_default().into_iter().map(adapter).collect()
}

fn adapter(card: Card) -> Adapter {
    Adapter {
        name: card.name,
        kind: Kind::Cuda,
        api: "cuda".to_owned(),
        driver: card.driver,
        is_software: false,
        is_discrete: true,
        pci_address: Some(card.pci_address),
        // The address tells which of wgpu's adapters is the same card.
        uuid: None,
        memory_bytes: Some(card.memory_bytes),
        vendor: NVIDIA,
        index: card.index,
    }
}

pub(crate) fn open(adapter: &Adapter) -> CommResult<Device> {
    burnring_cuda::open(&burnring_cuda::cards()?[adapter.index])
}

pub(crate) fn describe(device: &Device) -> Option<Description> {
    let adapter = Some(adapter(burnring_cuda::card_of(device)?));
    Some(Description { kind: Some(Kind::Cuda), adapter, ..Description::default() })
}
