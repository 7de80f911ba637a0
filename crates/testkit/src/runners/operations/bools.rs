//! The operations on bools.

use burn_backend::{Backend, FloatDType, IntDType, Shape, Slice};

use super::sheet::{Sheet, boolean, cases, float, int};

pub(super) fn run<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let (make, device, store) = (sheet.operands(), sheet.device, sheet.dtypes.bool_dtype);
    let x = || make.bools(&[3, 4], 0b1001_0101_0011);
    let y = || make.bools(&[3, 4], 0b1100_1110_0101);
    let mask = || make.bools(&[3, 4], 0b0011_1010_0110);
    let columns = || make.indices(&[3, 2], &[3, 0, 1, 2, 0, 1]);
    let rows = || make.indices(&[2], &[2, 0]);
    let window = [Slice::new(1, Some(3), 1), Slice::new(0, Some(4), 2)];
    cases! { sheet, boolean =>
        bool_zeros(Shape::new([2, 3]), device, store);
        bool_ones(Shape::new([2, 3]), device, store);
        bool_slice_assign(B::bool_empty(Shape::new([3, 4]), device, store), &[Slice::full(); 2], x());
        bool_reshape(x(), Shape::new([2, 6]));
        bool_swap_dims(x(), 0, 1);
        bool_permute(make.bools(&[2, 3, 2], 0b1001_0101_0011), &[1, 2, 0]);
        bool_flip(x(), &[1]);
        bool_expand(make.bools(&[3, 1], 0b011), Shape::new([2, 3, 4]));
        bool_unfold(x(), 1, 2, 1);
        bool_slice(x(), &window);
        bool_slice_assign(x(), &window, make.bools(&[2, 2], 0b1010));
        bool_select(x(), 0, rows());
        bool_select_or(x(), 0, rows(), make.bools(&[2, 4], 0b0100_0010));
        bool_gather(1, x(), columns());
        bool_scatter_or(1, x(), columns(), make.bools(&[3, 2], 0b10_0101));
        bool_mask_where(x(), mask(), y());
        bool_mask_fill(x(), mask(), true.into());
        bool_repeat_dim(x(), 0, 2);
        bool_cat(vec![x(), y()], 1);
        bool_equal(x(), y());
        bool_equal_elem(x(), false.into());
        bool_not_equal(x(), y());
        bool_not_equal_elem(x(), false.into());
        bool_not(x());
        bool_and(x(), y());
        bool_or(x(), y());
        bool_xor(x(), y());
        bool_all(x());
        bool_all_dim(x(), 0);
        bool_any(x());
        bool_any_dim(make.bools(&[3, 2], 0b00_0110), 1);
    }
    cases! { sheet, int => bool_into_int(x(), IntDType::I32); }
    cases! { sheet, float => bool_into_float(x(), FloatDType::F32); }
}
