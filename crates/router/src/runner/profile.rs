use burn_backend::quantization::QuantScheme;
use burn_backend::{Backend, BoolStore, DType, DTypeUsageSet, DeviceOps, DeviceSettings};
use serde::{Deserialize, Serialize};

/// What a device is called and can do. A worker tells the driver once, so asking costs no message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) name: String,
    pub(crate) settings: DeviceSettings,
    usages: Vec<(DType, u8)>,
}

impl Profile {
    pub(super) fn of<B: Backend>(device: &B::Device) -> Self {
        use DType::*;
        let numbers = [F64, F32, Flex32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
        let bools = [BoolStore::Native, BoolStore::U8, BoolStore::U32].map(Bool);
        let dtypes = numbers.into_iter().chain(bools).chain([QFloat(QuantScheme::default())]);
        let usages = dtypes.map(|dtype| (dtype, B::dtype_usage(device, dtype).as_u8())).collect();
        Self { name: B::name(device), settings: device.defaults(), usages }
    }

    /// That of a device that does not exist.
    pub(crate) fn absent() -> Self {
        let settings = DeviceSettings::with_dtypes(DType::F32, DType::I32, BoolStore::Native);
        Self { name: "no device".into(), settings, usages: Vec::new() }
    }

    /// Quantization schemes are too many to list, so the default stands for all.
    pub(crate) fn usage(&self, dtype: DType) -> DTypeUsageSet {
        let listed = match dtype {
            DType::QFloat(_) => DType::QFloat(QuantScheme::default()),
            other => other,
        };
        let entry = self.usages.iter().find(|(dtype, _)| *dtype == listed);
        DTypeUsageSet::from_u8_truncated(entry.map_or(0, |(_, bits)| *bits))
    }

    /// How the device stores `dtype`. Backends differ in their bools, and a move keeps the dtype.
    pub(super) fn stored(&self, dtype: DType) -> DType {
        match dtype.is_bool() && self.usage(dtype).is_empty() {
            true => self.settings.bool_dtype.into(),
            false => dtype,
        }
    }
}
