//! Draws the sweep. The picture has no background, and its colours show on light and dark ones.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

use super::rows::{Metric, bytes};
use super::sweep::{MeasuredCurve, POWERS};

const INK: RGBColor = RGBColor(0x7a, 0x82, 0x8c);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw(curves: &[MeasuredCurve], path: &Path) -> Result<()> {
    let picture = SVGBackend::new(path, (880, 330)).into_drawing_area();
    let (left, right) = picture.split_horizontally(440);
    let of = |metric| Vec::from_iter(curves.iter().filter(|it| it.curve.metric == metric));
    let (latencies, bandwidths) = (of(Metric::Latency), of(Metric::Bandwidth));
    if let Some((least, most)) = extremes(&latencies) {
        let axis = (10f64.powf(least.log10().floor())..most * 1.5).log_scale();
        panel(&left, "Latency, µs", LogCoord::from(axis), &latencies)?;
    }
    if let Some((_, most)) = extremes(&bandwidths) {
        let axis = plotters::coord::types::RangedCoordf64::from(0.0..most * 1.1);
        panel(&right, "Bandwidth, GB/s", axis, &bandwidths)?;
    }
    Ok(picture.present()?)
}

fn extremes(curves: &[&MeasuredCurve]) -> Option<(f64, f64)> {
    let figures = || curves.iter().flat_map(|curve| &curve.figures).copied();
    figures().reduce(f64::min).zip(figures().reduce(f64::max))
}

fn panel<Y>(area: &Area<'_>, title: &str, axis: Y, curves: &[&MeasuredCurve]) -> Result<()>
where
    Y: Ranged<ValueType = f64> + ValueFormatter<f64>,
{
    let font = |size: u32| ("sans-serif", size).into_font().color(&INK);
    let sizes = (*POWERS.start()..*POWERS.end()).with_key_points(vec![3, 6, 10, 13, 16, 20, 23]);
    let mut chart = ChartBuilder::on(area)
        .caption(title, font(19))
        .margin(6)
        .margin_right(24)
        .x_label_area_size(24)
        .y_label_area_size(46)
        .build_cartesian_2d(sizes, axis)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .light_line_style(TRANSPARENT)
        .bold_line_style(INK.mix(0.25))
        .axis_style(INK)
        .label_style(font(15))
        .y_labels(6)
        .x_label_formatter(&|power| bytes(1 << power))
        .y_label_formatter(&|value| (*value as f32).to_string())
        .draw()?;
    for MeasuredCurve { curve, figures } in curves {
        let name = curve.benchmark.to_string().replace('`', "");
        let style = colour(&name).stroke_width(2);
        let points = POWERS.zip(figures.iter().copied());
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font(15))
        .draw()?;
    Ok(())
}

/// Each operation has one colour in both panels.
fn colour(name: &str) -> RGBColor {
    match name.split('_').nth(1) {
        Some("send") => RGBColor(0x2b, 0x8f, 0xd6),
        Some("write") => RGBColor(0xd5, 0x5e, 0x00),
        Some("read") => RGBColor(0x00, 0x9e, 0x73),
        _ => INK,
    }
}
