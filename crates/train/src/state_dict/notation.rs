use burn_pack::Scalar;
use serde::{Deserialize, Serialize};

/// A scalar with its type, such as `"f64 0.05"`. JSON's own numbers have no infinity, and not every
/// parser keeps their last bit.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Number(pub(crate) Scalar);

/// As it is written, so that a NaN equals itself.
impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        String::from(*self) == String::from(*other)
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        match number.0 {
            Scalar::Int(value) => format!("i64 {value}"),
            Scalar::UInt(value) => format!("u64 {value}"),
            Scalar::Float(value) => format!("f64 {value:?}"),
            Scalar::Bool(value) => format!("bool {value}"),
        }
    }
}

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let scalar = match text.split_once(' ') {
            Some(("i64", value)) => value.parse().ok().map(Scalar::Int),
            Some(("u64", value)) => value.parse().ok().map(Scalar::UInt),
            Some(("f64", value)) => value.parse().ok().map(Scalar::Float),
            Some(("bool", value)) => value.parse().ok().map(Scalar::Bool),
            _ => None,
        };
        scalar.map(Self).ok_or_else(|| format!("{text:?} is not a type and a number"))
    }
}
