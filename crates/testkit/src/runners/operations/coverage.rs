//! Fails when Burn's IR has an operation that no case issues.

use std::collections::BTreeSet;
use std::sync::Mutex;

use burn_backend::{DType, DTypeUsageSet, ExecutionError, Shape, TensorData};
use burn_flex::FlexDevice;
use burn_ir::{
    ActivationOperationIr, BaseOperationIr, BoolOperationIr, DistributedOperationIr,
    FloatOperationIr, GraphBindings, GraphId, IntOperationIr, ModuleOperationIr,
    NumericOperationIr, OperationIr, TensorId, TensorIr,
};
use burn_router::{BackendRouter, MultiBackendBridge, RouterChannel, RouterClient, RouterTensor};
use burn_std::future::DynFut;
use serde::de::{Deserialize, Deserializer, Error, Visitor, value};

use super::{Options, random, run_all};

/// What the random graphs issue instead.
const IN_GRAPHS: [&str; 3] = ["Custom", "Distributed::AllReduce", "Distributed::SyncCollective"];

/// What Burn's router has no way to issue.
const NEVER_ISSUED: [&str; 12] = [
    // It composes these from other operations, and cases check the result.
    "Float::IsInf",
    "Float::IsNan",
    "Module::CtcLoss",
    "Module::CtcLossBackward",
    // It panics on this. `Router` issues it itself, and a case checks the result.
    "NumericFloat::Powi",
    // It has no quantized operations.
    "Float::Dequantize",
    "Float::Quantize",
    // Backends have no such methods.
    "BaseBool::Cast",
    "BaseBool::GatherNd",
    "BaseBool::ScatterNd",
    "NumericFloat::IntRandom",
    "NumericInt::SumDims",
];

#[test]
fn every_operation_of_burn_has_a_case() {
    run_all::<BackendRouter<Recorder>>(&FlexDevice, &Options::default());
    random::check::<BackendRouter<Recorder>>(&FlexDevice);

    let issued = ISSUED.lock().unwrap();
    let missing: BTreeSet<String> = vocabulary().filter(|name| !issued.contains(name)).collect();
    assert_eq!(missing, IN_GRAPHS.into_iter().chain(NEVER_ISSUED).map(String::from).collect());
}

/// The name of every operation, such as `Module::Conv2d`.
fn vocabulary() -> impl Iterator<Item = String> {
    variants::<OperationIr>().iter().flat_map(|&family| {
        let members = match family {
            "BaseFloat" | "BaseInt" | "BaseBool" => variants::<BaseOperationIr>(),
            "NumericFloat" | "NumericInt" => variants::<NumericOperationIr>(),
            "Float" => variants::<FloatOperationIr>(),
            "Int" => variants::<IntOperationIr>(),
            "Bool" => variants::<BoolOperationIr>(),
            "Module" => variants::<ModuleOperationIr>(),
            "Activation" => variants::<ActivationOperationIr>(),
            "Distributed" => variants::<DistributedOperationIr>(),
            _ => return vec![family.to_owned()],
        };
        members.iter().map(|member| format!("{family}::{member}")).collect()
    })
}

/// The variants of an enum, which its `Deserialize` tells to whoever asks.
fn variants<'de, E: Deserialize<'de>>() -> &'static [&'static str] {
    struct Asker<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for Asker<'_> {
        type Error = value::Error;

        fn deserialize_enum<V: Visitor<'de>>(
            self,
            _: &'static str,
            variants: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = variants;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(Error::custom("there is no value"))
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
        }
    }

    let mut variants: &[&str] = &[];
    assert!(E::deserialize(Asker(&mut variants)).is_err() && !variants.is_empty());
    variants
}

static ISSUED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A channel that runs nothing, and notes what it was asked to.
#[derive(Clone)]
struct Recorder;

impl RouterClient for Recorder {
    type Device = FlexDevice;

    fn register_op(&self, operation: OperationIr) {
        // Such as `Float(F32, Exp(UnaryOpIr { …`.
        let text = format!("{operation:?}");
        let mut parts = text.split('(');
        let family = parts.next().unwrap();
        let member = parts.next().unwrap().rsplit(' ').next().unwrap();
        ISSUED.lock().unwrap().extend([family.to_owned(), format!("{family}::{member}")]);
    }

    fn read_tensor_async(&self, _: TensorIr) -> DynFut<Result<TensorData, ExecutionError>> {
        Box::pin(async { Err(ExecutionError::with_context("nothing ran")) })
    }

    fn create_empty_handle(&self) -> TensorId {
        TensorId::new(0)
    }

    fn register_tensor_data(&self, data: TensorData) -> RouterTensor<Self> {
        RouterTensor::new(TensorId::new(0), data.shape().clone(), data.dtype(), Self)
    }

    fn device(&self) -> FlexDevice {
        FlexDevice
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        Ok(())
    }

    fn dtype_usage(&self, _: DType) -> DTypeUsageSet {
        DTypeUsageSet::all()
    }

    fn flush(&self) {}
    fn seed(&self, _: u64) {}
    fn register_and_execute_graph(&self, _: GraphId, _: Vec<OperationIr>, _: GraphBindings) {}
    fn execute_graph(&self, _: GraphId, _: GraphBindings) {}
    fn register_alias(&self, _: TensorId, _: TensorId) {}
}

impl RouterChannel for Recorder {
    type Device = FlexDevice;
    type Bridge = Self;
    type Client = Self;

    fn name(_: &FlexDevice) -> String {
        "recorder".to_owned()
    }

    fn init_client(_: &FlexDevice) -> Self {
        Self
    }

    fn get_tensor_handle(_: &TensorIr, _: &Self) {}

    fn register_tensor(_: &Self, (): (), shape: Shape, dtype: DType) -> RouterTensor<Self> {
        RouterTensor::new(TensorId::new(0), shape, dtype, Self)
    }
}

impl MultiBackendBridge for Recorder {
    type TensorHandle = ();
    type Device = FlexDevice;

    fn change_backend_float((): (), _: Shape, _: &FlexDevice) {}
    fn change_backend_int((): (), _: Shape, _: &FlexDevice) {}
    fn change_backend_bool((): (), _: Shape, _: &FlexDevice) {}
}
