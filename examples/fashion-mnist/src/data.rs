//! The pictures, and batches of them.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;

use crate::idx;

pub(crate) const SIDE: usize = 28;
pub(crate) const CLASSES: usize = 10;

#[derive(Clone, Debug)]
pub(crate) struct Picture {
    pixels: [u8; SIDE * SIDE],
    class: u8,
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    /// From 0 to 1, as `[pictures, 1, SIDE, SIDE]`.
    pub(crate) pixels: Tensor<4>,
    pub(crate) classes: Tensor<1, Int>,
}

/// Reads the training set and the test set.
pub(crate) fn read(folder: &Path) -> Result<[InMemDataset<Picture>; 2]> {
    Ok([read_set(folder, "train")?, read_set(folder, "t10k")?])
}

fn read_set(folder: &Path, set: &str) -> Result<InMemDataset<Picture>> {
    let [images, labels] = ["images-idx3", "labels-idx1"].map(|kind| format!("{set}-{kind}-ubyte"));
    let pixels = idx::read(folder, &images, &[SIDE as u32; 2])?;
    let classes = idx::read(folder, &labels, &[])?;
    let pictures = pixels.as_chunks().0;
    let (count, labelled) = (pictures.len(), classes.len());
    ensure!(count == labelled, "{images} has {count} pictures, but {labels} has {labelled} labels");
    if let Some(odd) = classes.iter().find(|&&class| usize::from(class) >= CLASSES) {
        bail!("{labels} has the label {odd}, but there are only {CLASSES} classes");
    }
    let pictures = pictures.iter().zip(classes).map(|(&pixels, class)| Picture { pixels, class });
    Ok(InMemDataset::new(pictures.collect()))
}

pub(crate) struct PictureBatcher;

impl Batcher<Picture, Batch> for PictureBatcher {
    fn batch(&self, pictures: Vec<Picture>, device: &Device) -> Batch {
        let pixels = pictures.iter().flat_map(|picture| &picture.pixels);
        let pixels = Vec::from_iter(pixels.map(|&pixel| f32::from(pixel) / 255.0));
        let classes = Vec::from_iter(pictures.iter().map(|picture| i32::from(picture.class)));
        Batch {
            pixels: Tensor::from_data(
                TensorData::new(pixels, [pictures.len(), 1, SIDE, SIDE]),
                device,
            ),
            classes: Tensor::from_data(&classes[..], device),
        }
    }
}
