//! The operations on floats.

use burn_backend::tensor::IndexingUpdateOp::{Add, Assign};
use burn_backend::{Backend, BoolDType, FloatDType, IntDType, Shape, Slice};
use burn_std::ops::PadMode;

use super::sheet::{Output, Sheet, boolean, cases, float, int};

pub(super) fn run<B: Backend>(sheet: &mut Sheet<'_, B>) {
    layout(sheet);
    arithmetic(sheet);
    reductions(sheet);
    comparisons(sheet);
    activations(sheet);
}

fn layout<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let (make, device, dtype) = (sheet.operands(), sheet.device, sheet.dtypes.float_dtype);
    let (x, y) = (|| make.floats(&[3, 4], 0), || make.floats(&[3, 4], 1));
    let columns = || make.indices(&[3, 2], &[3, 0, 1, 2, 0, 1]);
    let rows = || make.indices(&[2], &[2, 0]);
    let cells = || make.indices(&[2, 2], &[2, 1, 0, 3]);
    let mask = || make.bools(&[3, 4], 0b1001_0110_0011);
    let window = [Slice::new(1, Some(3), 1), Slice::new(0, Some(4), 2)];
    cases! { sheet, float =>
        float_zeros(Shape::new([2, 3]), device, dtype);
        float_ones(Shape::new([2, 3]), device, dtype);
        float_full(Shape::new([2, 3]), 1.5.into(), device, dtype);
        float_slice_assign(B::float_empty(Shape::new([3, 4]), device, dtype), &[Slice::full(); 2], x());
        float_reshape(x(), Shape::new([2, 6]));
        float_swap_dims(x(), 0, 1);
        float_permute(make.floats(&[2, 3, 4], 0), &[2, 0, 1]);
        float_flip(x(), &[1]);
        float_expand(make.floats(&[3, 1], 0), Shape::new([2, 3, 4]));
        float_unfold(x(), 1, 2, 2);
        float_slice(x(), &window);
        float_slice(x(), &[Slice::full(), Slice::new(0, Some(4), -1)]);
        float_slice_assign(x(), &window, make.floats(&[2, 2], 2));
        float_select(x(), 0, rows());
        float_select_assign(x(), 0, rows(), make.floats(&[2, 4], 2), Add);
        float_gather(1, x(), columns());
        float_scatter(1, x(), columns(), make.floats(&[3, 2], 2), Add);
        float_gather_nd(x(), cells());
        float_scatter_nd(x(), cells(), make.floats(&[2], 2), Assign);
        float_mask_where(x(), mask(), y());
        float_mask_fill(x(), mask(), 7.0.into());
        float_repeat_dim(x(), 1, 2);
        float_cat(vec![x(), y(), make.floats(&[1, 4], 2)], 0);
        float_pad(x(), &[(1, 0), (2, 1)], PadMode::Constant(3.0));
        float_pad(x(), &[(1, 0), (2, 1)], PadMode::Reflect);
        float_pad(x(), &[(1, 0), (2, 1)], PadMode::Edge);
        float_cast(x(), FloatDType::F32);
    }
    cases! { sheet, int => float_into_int(x(), IntDType::I32); }
}

fn arithmetic<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (x, y) = (|| make.floats(&[3, 4], 0), || make.floats(&[3, 4], 1));
    let positive = || make.mapped_floats(&[3, 4], 0, f32::abs);
    let below_one = || make.mapped_floats(&[3, 4], 0, |value| value / 2.0);
    let above_one = || make.mapped_floats(&[3, 4], 0, |value| value + 3.0);
    cases! { sheet, float =>
        float_add(x(), make.floats(&[1, 4], 1));
        float_add_scalar(x(), 0.5.into());
        float_sub(x(), y());
        float_sub_scalar(x(), 0.5.into());
        float_mul(x(), y());
        float_mul_scalar(x(), 1.5.into());
        float_div(x(), y());
        float_div_scalar(x(), 1.5.into());
        float_remainder(x(), above_one());
        float_remainder_scalar(x(), 0.75.into());
        float_neg(x());
        float_abs(x());
        float_sign(x());
        float_recip(x());
        float_clamp(x(), (-0.5).into(), 1.0.into());
        float_clamp_min(x(), (-0.5).into());
        float_clamp_max(x(), 1.0.into());
        float_powf(positive(), y());
        float_powf_scalar_impl(positive(), 1.5.into());
        float_powi(x(), make.indices(&[1, 4], &[0, 1, 2, 3]));
        float_powi_scalar_impl(x(), 3.into());
        float_exp(x());
        float_log(positive());
        float_log1p(positive());
        float_sqrt(positive());
        float_erf(x());
        float_cos(x());
        float_cosh(x());
        float_sin(x());
        float_sinh(x());
        float_tan(below_one());
        float_tanh(x());
        float_acos(below_one());
        float_acosh(above_one());
        float_asin(below_one());
        float_asinh(x());
        float_atan(x());
        float_atanh(below_one());
        float_atan2(x(), y());
        float_hypot(x(), y());
        float_round(x());
        float_floor(x());
        float_ceil(x());
        float_trunc(x());
        float_matmul(make.floats(&[2, 3, 4], 0), make.floats(&[1, 4, 5], 1));
        float_cross(x(), y(), 0);
    }
}

fn reductions<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let x = || make.floats(&[3, 4], 0);
    let index = IntDType::I32;
    cases! { sheet, float =>
        float_sum(x());
        float_sum_dim(x(), 1);
        float_sum_dims(make.floats(&[2, 3, 4], 0), &[0, 2]);
        float_prod(x());
        float_prod_dim(x(), 0);
        float_mean(x());
        float_mean_dim(x(), 1);
        float_max(x());
        float_max_dim(x(), 1);
        float_max_abs(x());
        float_max_abs_dim(x(), 0);
        float_min(x());
        float_min_dim(x(), 0);
        float_cumsum(x(), 1);
        float_cumprod(x(), 0);
        float_cummin(x(), 1);
        float_cummax(x(), 0);
        float_sort(x(), 1, true);
        float_topk(x(), 1, 2);
    }
    cases! { sheet, int =>
        float_argmax(x(), 1, index);
        float_argmin(x(), 0, index);
        float_argsort(x(), 1, false, index);
        float_argtopk(x(), 1, 2, index);
    }
    cases! { sheet, |(values, indices)| vec![Output::Float(values), Output::Int(indices)] =>
        float_max_dim_with_indices(x(), 1, index);
        float_min_dim_with_indices(x(), 0, index);
        float_sort_with_indices(x(), 0, false, index);
        float_topk_with_indices(x(), 1, 3, index);
    }
}

fn comparisons<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let store: BoolDType = sheet.dtypes.bool_dtype;
    // Whole numbers, so that some are equal and some are zero.
    let x = || make.mapped_floats(&[3, 4], 0, f32::round);
    let y = || make.mapped_floats(&[3, 4], 1, f32::round);
    let special = || make.mapped_floats(&[3, 4], 0, |value| value.round() / 0.0);
    cases! { sheet, boolean =>
        float_equal(x(), y(), store);
        float_equal_elem(x(), 1.0.into(), store);
        float_not_equal(x(), y(), store);
        float_not_equal_elem(x(), 1.0.into(), store);
        float_greater(x(), y(), store);
        float_greater_elem(x(), 1.0.into(), store);
        float_greater_equal(x(), y(), store);
        float_greater_equal_elem(x(), 1.0.into(), store);
        float_lower(x(), y(), store);
        float_lower_elem(x(), 1.0.into(), store);
        float_lower_equal(x(), y(), store);
        float_lower_equal_elem(x(), 1.0.into(), store);
        float_all(x(), store);
        float_all_dim(x(), 0, store);
        float_any(x(), store);
        float_any_dim(x(), 0, store);
        float_is_nan(special(), store);
        float_is_inf(special(), store);
    }
}

fn activations<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (x, grad) = (|| make.floats(&[3, 4], 0), || make.floats(&[3, 4], 1));
    cases! { sheet, float =>
        relu(x());
        relu_backward(x(), grad());
        leaky_relu(x(), 0.25.into());
        prelu(x(), make.floats(&[1, 4], 2));
        gelu(x());
        gelu_backward(x(), grad());
        sigmoid(x());
        sigmoid_backward(x(), grad());
        hard_sigmoid(x(), 0.5.into(), 0.25.into());
        log_sigmoid(x());
        log_sigmoid_backward(x(), grad());
        softmax(x(), 1);
        log_softmax(x(), 0);
        softmin(x(), 1);
    }
}
