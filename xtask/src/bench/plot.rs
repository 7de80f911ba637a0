//! All-reduce on each contender, relative to Open MPI, as an SVG.
//!
//! It has no background, and its colours are mid-tones, so that it suits light and dark pages.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::case::{Collective, Link, size_name};
use super::contender::Contender;
use super::results::Measurement;

const PANEL: (u32, u32) = (420, 270);
const TITLE_HEIGHT: u32 = 64;
const INK: RGBColor = RGBColor(0x76, 0x7e, 0x88);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) fn draw(measurements: &[Measurement]) -> Result<String> {
    let plotted = measurements.iter().filter(|it| {
        it.case.collective == Collective::AllReduce
            && it.case.link != Link::Gigabit
            && it.outcomes.contains_key(&Contender::OpenMpi)
    });
    let mut plotted: Vec<&Measurement> = plotted.collect();
    plotted.sort_by_key(|it| (it.case.ranks, it.case.link));
    let stage = |it: &Measurement| (it.case.link, it.case.ranks);
    let panels: Vec<_> = plotted.chunk_by(|a, b| stage(a) == stage(b)).collect();
    let rows = panels.len().div_ceil(2);

    let mut svg = String::new();
    let size = (2 * PANEL.0, TITLE_HEIGHT + rows as u32 * PANEL.1);
    {
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let (top, rest) = whole.split_vertically(TITLE_HEIGHT);
        let title = match rows {
            0 => "Nothing to plot: this run did not time Open MPI's all-reduce on one host",
            _ => "All-reduce: times as fast as Open MPI at its best settings (higher is better)",
        };
        top.draw_text(title, &text(20), (12, 8))?;
        legend(&top, &plotted)?;
        for (area, measurements) in rest.split_evenly((rows.max(1), 2)).iter().zip(panels) {
            panel(area, measurements)?;
        }
        whole.present()?;
    }
    Ok(svg)
}

fn legend(area: &Area, plotted: &[&Measurement]) -> Result<()> {
    let (mut x, y) = (12, 46);
    for &(contenders, name, color) in LINES {
        if plotted.iter().any(|it| speed(it, contenders).is_some()) {
            area.draw(&PathElement::new([(x, y), (x + 20, y)], stroke(contenders, color)))?;
            area.draw_text(name, &text(16), (x + 26, y - 5))?;
            x += 42 + 7 * name.len() as i32;
        }
    }
    Ok(())
}

fn panel(area: &Area, measurements: &[&Measurement]) -> Result<()> {
    let speeds =
        measurements.iter().flat_map(|it| LINES.iter().filter_map(|line| speed(it, line.0)));
    let (low, high) = speeds.fold((-1.0, 1.0), |(low, high), it| (it.min(low), it.max(high)));
    let (low, high) = (low.floor() as i32, high.ceil() as i32);
    let case = measurements[0].case;
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{} ranks, {}", case.ranks, case.link), text(18))
        .margin(10)
        .margin_right(30)
        .x_label_area_size(24)
        .y_label_area_size(44)
        .build_cartesian_2d(0..(measurements.len() - 1).max(1), f64::from(low)..f64::from(high))?;
    let size = |index: &usize| measurements.get(*index).map(|it| size_name(it.case.bytes));
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .x_labels(8)
        .y_labels((high - low + 1) as usize)
        .x_label_formatter(&|index| size(index).unwrap_or_default())
        .y_label_formatter(&|&power| match power {
            0.0.. => format!("{}×", power.exp2()),
            _ => format!("1/{}", (-power).exp2()),
        })
        .label_style(text(15))
        .axis_style(INK.mix(0.5))
        .bold_line_style(INK.mix(0.25))
        .draw()?;
    for &(contenders, _, color) in LINES.iter().rev() {
        let point = |(index, it): (usize, &&Measurement)| Some((index, speed(it, contenders)?));
        let points = measurements.iter().enumerate().filter_map(point);
        let style = stroke(contenders, color);
        chart
            .draw_series(LineSeries::new(points, style.filled()).point_size(style.stroke_width))?;
    }
    Ok(())
}

/// A line follows the fastest of its contenders.
const LINES: &[(&[Contender], &str, RGBColor)] = {
    use Contender::*;
    &[
        (&[Burnring], "burnring", RGBColor(0xe8, 0x59, 0x0c)),
        (&[SharedBuffer], "in a SharedBuffer", RGBColor(0xc2, 0x91, 0x00)),
        (&[OpenMpi], "Open MPI", RGBColor(0x2f, 0x81, 0xf7)),
        (&[OpenMpi5], "Open MPI 5", RGBColor(0x6c, 0xb0, 0xe0)),
        (&[Mpich], "MPICH", RGBColor(0xa3, 0x71, 0xf7)),
        (&[Gloo, Pytorch], "Gloo", RGBColor(0x1a, 0x9e, 0x8f)),
        (&Contender::BARE_LOOPS, "bare loop", INK),
    ]
};

/// In powers of two.
fn speed(measurement: &Measurement, contenders: &[Contender]) -> Option<f64> {
    let ratios = contenders.iter().filter_map(|&it| measurement.ratio(it, Contender::OpenMpi));
    ratios.reduce(f64::max).map(f64::log2)
}

fn stroke(contenders: &[Contender], color: RGBColor) -> ShapeStyle {
    color.stroke_width(if contenders[0].is_ours() { 3 } else { 2 })
}

fn text(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}
