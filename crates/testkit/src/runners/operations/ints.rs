//! The operations on integers. No result overflows 8 bits.

use burn_backend::tensor::IndexingUpdateOp::{Add, Assign};
use burn_backend::{Backend, DType, FloatDType, IntDType, Shape, Slice};
use burn_std::ops::PadMode;

use super::sheet::{Output, Sheet, boolean, cases, float, int};

const X: [i64; 12] = [7, 12, 1, 9, 4, 2, 11, 6, 10, 3, 8, 5];
const Y: [i64; 12] = [7, 5, 1, 2, 3, 2, 4, 6, 1, 3, 5, 4];

pub(super) fn run<B: Backend>(sheet: &mut Sheet<'_, B>) {
    layout(sheet);
    arithmetic(sheet);
    reductions(sheet);
    comparisons(sheet);
}

fn layout<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let (make, device, dtype) = (sheet.operands(), sheet.device, sheet.dtypes.int_dtype);
    let (x, y) = (|| make.ints(&[3, 4], &X), || make.ints(&[3, 4], &Y));
    let columns = || make.indices(&[3, 2], &[3, 0, 1, 2, 0, 1]);
    let rows = || make.indices(&[2], &[2, 0]);
    let cells = || make.indices(&[2, 2], &[2, 1, 0, 3]);
    let mask = || make.bools(&[3, 4], 0b1001_0110_0011);
    let window = [Slice::new(1, Some(3), 1), Slice::new(0, Some(4), 2)];
    cases! { sheet, int =>
        int_zeros(Shape::new([2, 3]), device, dtype);
        int_ones(Shape::new([2, 3]), device, dtype);
        int_full(Shape::new([2, 3]), 5.into(), device, dtype);
        int_slice_assign(B::int_empty(Shape::new([3, 4]), device, dtype), &[Slice::full(); 2], x());
        int_reshape(x(), Shape::new([2, 6]));
        int_swap_dims(x(), 0, 1);
        int_permute(make.ints(&[2, 3, 2], &X), &[1, 2, 0]);
        int_flip(x(), &[0, 1]);
        int_expand(make.ints(&[3, 1], &X[..3]), Shape::new([2, 3, 4]));
        int_unfold(x(), 1, 2, 1);
        int_slice(x(), &window);
        int_slice_assign(x(), &window, make.ints(&[2, 2], &Y[..4]));
        int_select(x(), 0, rows());
        int_select_assign(x(), 0, rows(), make.ints(&[2, 4], &Y[..8]), Add);
        int_gather(1, x(), columns());
        int_scatter(1, x(), columns(), make.ints(&[3, 2], &Y[..6]), Add);
        int_gather_nd(x(), cells());
        int_scatter_nd(x(), cells(), make.ints(&[2], &Y[..2]), Assign);
        int_mask_where(x(), mask(), y());
        int_mask_fill(x(), mask(), 20.into());
        int_repeat_dim(x(), 0, 2);
        int_cat(vec![x(), y()], 1);
        int_pad(x(), &[(1, 0), (2, 1)], PadMode::Constant(3.0));
        int_cast(x(), IntDType::U32);
    }
    cases! { sheet, float => int_into_float(x(), FloatDType::F32); }
}

fn arithmetic<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (x, y) = (|| make.ints(&[3, 4], &X), || make.ints(&[3, 4], &Y));
    let small = || make.ints(&[1, 4], &[0, 1, 2, 3]);
    cases! { sheet, int =>
        int_add(x(), small());
        int_add_scalar(x(), 3.into());
        int_sub(x(), y());
        int_sub_scalar(x(), 1.into());
        int_mul(x(), y());
        int_mul_scalar(x(), 3.into());
        int_div(x(), y());
        int_div_scalar(x(), 3.into());
        int_remainder(x(), y());
        int_remainder_scalar(x(), 5.into());
        int_clamp(x(), 3.into(), 9.into());
        int_clamp_min(x(), 3.into());
        int_clamp_max(x(), 9.into());
        int_powi(make.ints(&[1, 4], &[5, 4, 3, 2]), small());
        int_powi_scalar_impl(small(), 3.into());
        bitwise_and(x(), y());
        bitwise_and_scalar(x(), 6.into());
        bitwise_or(x(), y());
        bitwise_or_scalar(x(), 6.into());
        bitwise_xor(x(), y());
        bitwise_xor_scalar(x(), 6.into());
        bitwise_not(x());
        bitwise_left_shift(x(), small());
        bitwise_left_shift_scalar(x(), 2.into());
        bitwise_right_shift(x(), small());
        bitwise_right_shift_scalar(x(), 2.into());
    }
    // Flex has no other to compare with.
    if matches!(sheet.subject, DType::I32 | DType::I64) {
        cases! { sheet, int => int_matmul(x(), make.ints(&[4, 1], &[0, 1, 2, 3])); }
    }
    if !sheet.subject.is_uint() {
        let signed = || make.ints(&[3, 4], &X.map(|value| value - 8));
        cases! { sheet, int =>
            int_neg(signed());
            int_mean(signed());
            int_abs(signed());
            int_sign(signed());
            int_max_abs(signed());
            int_max_abs_dim(signed(), 1);
        }
    }
}

fn reductions<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let x = || make.ints(&[3, 4], &X);
    let small = || make.ints(&[2, 2], &[2, 3, 5, 4]);
    cases! { sheet, int =>
        int_sum(x());
        int_sum_dim(x(), 1);
        int_prod(small());
        int_prod_dim(small(), 0);
        int_mean_dim(x(), 1);
        int_max(x());
        int_max_dim(x(), 1);
        int_min(x());
        int_min_dim(x(), 0);
        int_cumsum(x(), 1);
        int_cumprod(small(), 0);
        int_cummin(x(), 1);
        int_cummax(x(), 0);
        int_sort(x(), 1, true);
        int_topk(x(), 1, 2);
    }
    // Burn leaves the dtype of these indices to the backend.
    let positions = |indices| Output::Int(B::int_cast(indices, burn_backend::IntDType::I32));
    cases! { sheet, |indices| vec![positions(indices)] =>
        int_argmax(x(), 1);
        int_argmin(x(), 0);
        int_argsort(x(), 1, false);
        int_argtopk(x(), 1, 2);
    }
    cases! { sheet, |(values, indices)| vec![Output::Int(values), positions(indices)] =>
        int_max_dim_with_indices(x(), 1);
        int_min_dim_with_indices(x(), 0);
        int_sort_with_indices(x(), 0, false);
        int_topk_with_indices(x(), 1, 3);
    }
}

fn comparisons<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let (make, store) = (sheet.operands(), sheet.dtypes.bool_dtype);
    let (x, y) = (|| make.ints(&[3, 4], &X), || make.ints(&[3, 4], &Y));
    let sparse = || make.ints(&[2, 3], &[0, 0, 3, 0, 1, 2]);
    cases! { sheet, boolean =>
        int_equal(x(), y(), store);
        int_equal_elem(x(), 6.into(), store);
        int_not_equal(x(), y(), store);
        int_not_equal_elem(x(), 6.into(), store);
        int_greater(x(), y(), store);
        int_greater_elem(x(), 6.into(), store);
        int_greater_equal(y(), x(), store);
        int_greater_equal_elem(x(), 6.into(), store);
        int_lower(y(), x(), store);
        int_lower_elem(x(), 6.into(), store);
        int_lower_equal(x(), y(), store);
        int_lower_equal_elem(x(), 6.into(), store);
        int_all(sparse(), store);
        int_all_dim(sparse(), 0, store);
        int_any(sparse(), store);
        int_any_dim(sparse(), 0, store);
    }
}
