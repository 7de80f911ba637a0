//! The operations of layers, forward and backward.

use burn_backend::ops::{
    AttentionModuleOptions, ConvOptions, ConvTransposeOptions, DeformConvOptions,
    GridSampleOptions, GridSamplePaddingMode, InterpolateMode, InterpolateOptions, UnfoldOptions,
};
use burn_backend::{Backend, IntDType};

use super::sheet::{Output, Sheet, cases, float};

pub(super) fn run<B: Backend>(sheet: &mut Sheet<'_, B>) {
    dense(sheet);
    convolutions(sheet);
    transposed_convolutions(sheet);
    deformable_convolution(sheet);
    pools(sheet);
    resampling(sheet);
}

fn dense<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (x, grad) = (|| make.floats(&[2, 3, 4], 0), || make.floats(&[2, 3, 5], 1));
    let weight = || make.floats(&[4, 5], 2);
    let tokens = || make.indices(&[2, 3], &[3, 0, 1, 1, 2, 3]);
    let vector = |length, seed| make.floats(&[length], seed);
    let variance = || make.mapped_floats(&[3], 4, f32::abs);
    let heads = |seed| make.floats(&[1, 2, 3, 4], seed);
    let mask = || make.bools(&[1, 2, 3, 3], 0b100_010_000_001_100_010);
    let bias = || make.floats(&[1, 2, 3, 3], 3);
    let causal = AttentionModuleOptions { scale: Some(0.25), softcap: Some(2.0), is_causal: true };
    let plain = AttentionModuleOptions::default();
    let lengths = |values: [i64; 2]| make.indices(&[2], &values);
    let log_probabilities = || make.mapped_floats(&[5, 2, 4], 0, |value| value / 2.0 - 1.5);
    let labels = || make.indices(&[2, 2], &[1, 3, 2, 2]);
    cases! { sheet, float =>
        linear(x(), weight(), Some(vector(5, 3)));
        linear(x(), weight(), None);
        linear_x_backward(weight(), grad());
        linear_weight_backward(x(), grad());
        linear_bias_backward(grad());
        embedding(weight(), tokens());
        embedding_backward(weight(), grad(), tokens());
        layer_norm(x(), vector(4, 1), Some(vector(4, 2)), 0.125);
        batch_norm(x(), vector(3, 1), vector(3, 2), vector(3, 3), variance(), 0.125);
        attention(heads(0), heads(1), heads(2), None, None, causal);
        attention(heads(0), heads(1), heads(2), Some(mask()), Some(bias()), plain);
        ctc_loss(log_probabilities(), labels(), lengths([5, 4]), lengths([2, 2]), 0);
    }
}

/// The cases of one kind of convolution, whose operations all take the same arguments.
macro_rules! convolution {
    ($sheet:ident, $x:expr, $weight:expr, $output:expr, $options:expr =>
        $forward:ident, $weight_backward:ident, $bias_backward:ident $(, $x_backward:ident)?) => {{
        let make = $sheet.operands();
        let (x, weight) = (|| make.floats(&$x, 0), || make.floats(&$weight, 1));
        let (bias, grad) = (|| make.floats(&$output[1..2], 2), || make.floats(&$output, 3));
        let options = || $options;
        cases! { $sheet, float =>
            $forward(x(), weight(), Some(bias()), options());
            $weight_backward(x(), weight(), grad(), options());
            $bias_backward(x(), bias(), grad());
            $($x_backward(x(), weight(), grad(), options());)?
        }
    }};
}

fn convolutions<B: Backend>(sheet: &mut Sheet<'_, B>) {
    convolution!(sheet, [2, 4, 7], [6, 2, 3], [2, 6, 4], ConvOptions::new([2], [1], [1], 2) =>
        conv1d, conv1d_weight_backward, conv1d_bias_backward, conv1d_x_backward);
    convolution!(sheet, [1, 2, 5, 6], [3, 2, 3, 2], [1, 3, 3, 4],
        ConvOptions::new([2, 1], [1, 0], [1, 2], 1) =>
        conv2d, conv2d_weight_backward, conv2d_bias_backward, conv2d_x_backward);
    convolution!(sheet, [1, 2, 3, 4, 3], [3, 2, 2, 2, 2], [1, 3, 2, 2, 4],
        ConvOptions::new([1, 2, 1], [0, 0, 1], [1; 3], 1) =>
        conv3d, conv3d_weight_backward, conv3d_bias_backward, conv3d_x_backward);
    let make = sheet.operands();
    cases! { sheet, float =>
        unfold4d(make.floats(&[1, 2, 4, 5], 0), [2, 3], UnfoldOptions::new([2, 1], [1, 0], [1, 1]));
    }
}

fn transposed_convolutions<B: Backend>(sheet: &mut Sheet<'_, B>) {
    convolution!(sheet, [2, 2, 4], [2, 3, 3], [2, 3, 8],
        ConvTransposeOptions::new([2], [1], [1], [1], 1) =>
        conv_transpose1d, conv_transpose1d_weight_backward, conv_transpose1d_bias_backward);
    convolution!(sheet, [1, 2, 3, 4], [2, 3, 3, 2], [1, 3, 5, 5],
        ConvTransposeOptions::new([2, 1], [1, 0], [0, 0], [1, 1], 1) =>
        conv_transpose2d, conv_transpose2d_weight_backward, conv_transpose2d_bias_backward);
    convolution!(sheet, [1, 2, 2, 3, 2], [2, 3, 2, 2, 2], [1, 3, 3, 4, 4],
        ConvTransposeOptions::new([1, 1, 2], [0; 3], [0; 3], [1; 3], 1) =>
        conv_transpose3d, conv_transpose3d_weight_backward, conv_transpose3d_bias_backward);
}

fn deformable_convolution<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (x, weight) = (|| make.floats(&[1, 2, 4, 4], 0), || make.floats(&[3, 2, 2, 2], 1));
    let (offset, grad) = (|| make.floats(&[1, 8, 3, 3], 2), || make.floats(&[1, 3, 3, 3], 3));
    let (mask, bias) = (|| Some(make.floats(&[1, 4, 3, 3], 4)), || Some(make.floats(&[3], 5)));
    let options = || DeformConvOptions::new([1, 1], [0, 0], [1, 1], 1, 1);
    cases! { sheet, float =>
        deform_conv2d(x(), offset(), weight(), mask(), bias(), options());
        deform_conv2d(x(), offset(), weight(), None, None, options());
    }
    cases! { sheet, |grads| {
        let always = [grads.x_grad, grads.offset_grad, grads.weight_grad].into_iter();
        always.chain(grads.mask_grad).chain(grads.bias_grad).map(Output::Float).collect()
    } =>
        deform_conv2d_backward(x(), offset(), weight(), mask(), bias(), grad(), options());
        deform_conv2d_backward(x(), offset(), weight(), None, None, grad(), options());
    }
}

fn pools<B: Backend>(sheet: &mut Sheet<'_, B>) {
    let make = sheet.operands();
    let (line, line_grad) = (|| make.floats(&[1, 2, 7], 0), || make.floats(&[1, 2, 4], 1));
    let (image, image_grad) = (|| make.floats(&[1, 2, 5, 4], 0), || make.floats(&[1, 2, 3, 3], 1));
    let volume = || make.floats(&[1, 2, 3, 4, 3], 0);
    let (kernel, stride, padding, index) = ([3, 2], [2, 1], [1, 0], IntDType::I32);
    cases! { sheet, float =>
        avg_pool1d(line(), 3, 2, 1, false, false);
        avg_pool1d_backward(line(), line_grad(), 3, 2, 1, false, false);
        avg_pool2d(image(), kernel, stride, padding, true, false);
        avg_pool2d(image(), [2, 3], [2, 2], [0, 0], false, true);
        avg_pool2d_backward(image(), image_grad(), kernel, stride, padding, true, false);
        adaptive_avg_pool1d(line(), 4);
        adaptive_avg_pool1d_backward(line(), line_grad());
        adaptive_avg_pool2d(image(), [3, 2]);
        adaptive_avg_pool2d_backward(image(), image_grad());
        adaptive_avg_pool3d(volume(), [2, 3, 1]);
        adaptive_avg_pool3d_backward(volume(), make.floats(&[1, 2, 2, 3, 1], 1));
        max_pool1d(line(), 3, 2, 1, 1, false);
        max_pool2d(image(), kernel, stride, padding, [1, 2], false);
    }
    cases! { sheet, |pooled| vec![Output::Float(pooled.output), Output::Int(pooled.indices)] =>
        max_pool1d_with_indices(line(), 3, 2, 1, 1, false, index);
        max_pool2d_with_indices(image(), kernel, stride, padding, [1, 1], false, index);
    }
    let line_maxima = || B::max_pool1d_with_indices(line(), 3, 2, 1, 1, false, index).indices;
    let image_maxima = || {
        B::max_pool2d_with_indices(image(), kernel, stride, padding, [1, 1], false, index).indices
    };
    cases! { sheet, |grads| float(grads.x_grad) =>
        max_pool1d_with_indices_backward(line(), 3, 2, 1, 1, false, line_grad(), line_maxima());
        max_pool2d_with_indices_backward(
            image(), kernel, stride, padding, [1, 1], false, image_grad(), image_maxima()
        );
    }
}

fn resampling<B: Backend>(sheet: &mut Sheet<'_, B>) {
    use GridSamplePaddingMode::{Border, Reflection, Zeros};
    use InterpolateMode::{Bicubic, Bilinear, Lanczos3, Nearest};

    let make = sheet.operands();
    let (image, grad) = (|| make.floats(&[1, 2, 3, 4], 0), || make.floats(&[1, 2, 5, 7], 1));
    let grid = || make.floats(&[1, 2, 3, 2], 2);
    let by = InterpolateOptions::new;
    let padded = |mode| GridSampleOptions::new(Bilinear).with_padding_mode(mode);
    cases! { sheet, float =>
        interpolate(image(), [5, 7], by(Nearest));
        interpolate(image(), [5, 7], by(Bilinear).with_align_corners(false));
        interpolate(image(), [5, 7], by(Bicubic));
        interpolate(image(), [5, 7], by(Lanczos3));
        interpolate_backward(image(), grad(), [5, 7], by(Nearest));
        float_grid_sample_2d(image(), grid(), padded(Zeros));
        float_grid_sample_2d(image(), grid(), padded(Border));
        float_grid_sample_2d(image(), grid(), padded(Reflection).with_align_corners(true));
    }
}
