//! Says how two tensors differ.

use burn_backend::{DType, TensorData, bf16, f16};

/// How `found` differs from `expected`, if it does. With a `tolerance` of 0 the bits must be equal.
pub(super) fn difference(
    found: &TensorData,
    expected: &TensorData,
    tolerance: f64,
) -> Option<String> {
    let dtype = expected.dtype();
    if found.shape() != expected.shape() {
        return Some(format!("the shape is {}, not {}", found.shape(), expected.shape()));
    }
    let is_same = if dtype.is_bool() && found.dtype().is_bool() {
        found.iter::<bool>().eq(expected.iter::<bool>())
    } else if found.dtype() != dtype {
        return Some(format!("the dtype is {:?}, not {dtype:?}", found.dtype()));
    } else if dtype.is_float() && tolerance > 0.0 {
        let tolerance = tolerance.max(16.0 * epsilon(dtype));
        std::iter::zip(found.iter::<f64>(), expected.iter::<f64>()).all(|(found, expected)| {
            found == expected
                || (found.is_nan() && expected.is_nan())
                || ((found - expected) / (1.0 + expected.abs())).abs() <= tolerance
        })
    } else {
        found.as_bytes() == expected.as_bytes()
    };
    (!is_same).then(|| format!("the values are {found}, not {expected}"))
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => bf16::EPSILON.into(),
        DType::F16 | DType::Flex32 => f16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tolerance_forgives_and_only_floats() {
        let differs = |found, expected, tolerance| difference(found, expected, tolerance).is_some();
        let [one, near, far, nan, infinite] =
            [1.0_f32, 1.0001, 1.01, f32::NAN, f32::INFINITY].map(|value| TensorData::from([value]));
        let [int, next] = [1000, 1001].map(|value: i32| TensorData::from([value]));
        let (matrix, double) = (TensorData::from([[1.0_f32]]), TensorData::from([1.0_f64]));

        assert!(differs(&near, &one, 0.0) && !differs(&near, &one, 1e-3));
        for other in [&far, &nan, &infinite, &matrix, &double] {
            assert!(differs(other, &one, 1e-3) && differs(&one, other, 1e-3), "{other}");
            assert!(!differs(other, other, 1e-3));
        }
        assert!(differs(&next, &int, 0.1));
    }
}
