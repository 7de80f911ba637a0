//! What a runner needs to know of an operation, whatever the backend.

use burn_ir::{BaseOperationIr, CustomOpIr, OperationIr, TensorIr};

/// A custom operation whose name starts with this panics with the rest of its name, on any runner.
pub(super) const FAIL: &str = "burnring::fail ";

/// For tests: an operation that reads `input` and panics with `cause` in place of writing `output`.
#[doc(hidden)]
pub fn failing_op(cause: &str, input: TensorIr, output: TensorIr) -> CustomOpIr {
    let id = format!("{FAIL}{cause}");
    CustomOpIr { id, inputs: vec![input], outputs: vec![output], scalars: Vec::new() }
}

/// The operation's name in errors, such as `add_scalar`.
pub(super) fn name(operation: &OperationIr) -> String {
    if let OperationIr::Custom(custom) = operation {
        return if custom.id.starts_with(FAIL) { "fail".into() } else { custom.id.clone() };
    }
    // Burn names its operations only in `Debug`, as in `Float(F32, Exp(UnaryOpIr { .. }))`.
    let text = format!("{operation:?}");
    let variants = text.split('{').next().and_then(|head| head.rsplit_once('('));
    let variant = variants.and_then(|(variants, _)| variants.rsplit(['(', ' ']).next());
    let mut name = String::new();
    for letter in variant.unwrap_or_default().chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Whether the result shares the memory of the input, however large its shape.
pub(super) fn is_view(operation: &OperationIr) -> bool {
    use BaseOperationIr::{Expand, Flip, Permute, Slice, SwapDims, Unfold};
    use OperationIr::{BaseBool, BaseFloat, BaseInt};
    let (BaseFloat(base) | BaseInt(base) | BaseBool(base)) = operation else { return false };
    matches!(base, Expand(_) | Flip(_) | Permute(_) | Slice(_) | SwapDims(_) | Unfold(_))
}
