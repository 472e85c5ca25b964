//! Blurs boxes as DataComp does for faces.

use std::ops::Range;

use crate::layout::{Rect, Size};
use crate::pixels::Pixels;

/// The working memory for each pixel: three planes of `f32`.
pub(crate) const BYTES_PER_PIXEL: usize = 12;

/// Each box grows by a tenth of its longer side, and the Gaussian's sigma is a tenth of the longest
/// side of all. The blurred image is blended in through a mask of the boxes, blurred likewise.
pub(crate) fn blur(pixels: &mut Pixels, boxes: &[Rect]) {
    let Size { width, height } = pixels.size;
    let boxes: Vec<_> = boxes.iter().map(|it| it.scaled(width as f64, height as f64)).collect();
    let side = |rect: &Rect| rect.width().max(rect.height());
    let longest = boxes.iter().map(side).fold(0.0, f64::max);
    let sigma = (0.1 * longest).max(1.0);

    let mut mask = vec![0.0; pixels.size.area()];
    boxes.iter().for_each(|rect| fill(&mut mask, pixels.size, rect, 0.1 * side(rect)));
    gaussian(&mut mask, pixels.size, sigma);
    // A large box's sigma spreads a small box's mask so thin that the small face would show through.
    for small in boxes.iter().filter(|rect| side(rect) < 5.0 * sigma) {
        fill(&mut mask, pixels.size, small, 0.0);
    }

    let channels = pixels.color.channels();
    for channel in 0..channels {
        let values = pixels.data[channel..].iter().step_by(channels);
        let mut blurred: Vec<_> = values.map(|value| f32::from(*value)).collect();
        gaussian(&mut blurred, pixels.size, sigma);
        let values = pixels.data[channel..].iter_mut().step_by(channels);
        for (value, (blurred, weight)) in values.zip(blurred.iter().zip(&mask)) {
            *value = (f32::from(*value) * (1.0 - weight) + blurred * weight + 0.5) as u8;
        }
    }
}

fn fill(mask: &mut [f32], size: Size, rect: &Rect, margin: f64) {
    let span = |from: f64, to: f64, length: usize| -> Range<usize> {
        ((from - margin) as usize).min(length)..((to + margin).ceil() as usize).min(length)
    };
    for y in span(rect.top, rect.bottom, size.height) {
        mask[y * size.width..][span(rect.left, rect.right, size.width)].fill(1.0);
    }
}

/// Three moving averages in each direction come close to a Gaussian, in a time that does not depend
/// on sigma.
fn gaussian(plane: &mut [f32], size: Size, sigma: f64) {
    // An average over 2r + 1 values has the variance r(r + 1) / 3, and the variances add up.
    let exact = (sigma * sigma + 0.25).sqrt() - 0.5;
    let radii = [0, 1, 2].map(|nth| (exact + (f64::from(nth) + 0.5) / 3.0) as usize);
    let mut other = vec![0.0; plane.len()];
    for radius in radii {
        for (row, averaged) in plane.chunks(size.width).zip(other.chunks_mut(size.width)) {
            average_rows(row, averaged, 1, radius);
        }
        average_rows(&other, plane, size.width, radius);
    }
}

/// Averages each row with the `radius` rows on either side, mirrored at the ends.
fn average_rows(from: &[f32], to: &mut [f32], width: usize, radius: usize) {
    let (rows, radius) = ((from.len() / width) as isize, radius as isize);
    let row = |at: isize| {
        let at = if (0..rows).contains(&at) { at } else { at.rem_euclid(2 * rows) };
        &from[at.min(2 * rows - 1 - at) as usize * width..][..width]
    };
    let (mut sums, weight) = (vec![0.0; width], 1.0 / (2 * radius + 1) as f32);
    for at in -radius..=radius {
        sums.iter_mut().zip(row(at)).for_each(|(sum, value)| *sum += value);
    }
    for (at, averages) in (0..).zip(to.chunks_mut(width)) {
        let moving = row(at + radius + 1).iter().zip(row(at - radius));
        for ((average, sum), (entering, leaving)) in averages.iter_mut().zip(&mut sums).zip(moving)
        {
            *average = *sum * weight;
            *sum += entering - leaving;
        }
    }
}
