//! A perceptual hash, by the method of Python's `imagehash.phash`.

use std::array::from_fn;
use std::f32::consts::PI;

use crate::pixels::Pixels;

/// The width and height of the thumbnail that is hashed.
pub(crate) const SIDE: usize = 32;

/// Has a bit for each of the 8 by 8 lowest frequencies of a grey or RGB thumbnail, which is set if
/// that frequency's coefficient is above their median.
pub(crate) fn phash(thumbnail: &Pixels) -> u64 {
    let luma = |pixel: &[u8]| match *pixel {
        [r, g, b] => 0.299 * f32::from(r) + 0.587 * f32::from(g) + 0.114 * f32::from(b),
        _ => f32::from(pixel[0]),
    };
    let grey: Vec<_> = thumbnail.data.chunks(thumbnail.color.channels()).map(luma).collect();
    let cosines: [[f32; SIDE]; 8] = from_fn(|frequency| {
        from_fn(|at| (PI * frequency as f32 * (at as f32 + 0.5) / SIDE as f32).cos())
    });
    let dot = |values: &[f32], frequency: usize| -> f32 {
        values.iter().zip(cosines[frequency]).map(|(value, cosine)| value * cosine).sum()
    };
    let across: [[f32; SIDE]; 8] = from_fn(|u| from_fn(|y| dot(&grey[y * SIDE..][..SIDE], u)));
    // Rounding keeps the noise of floating point out of the hash of a plain image.
    let coefficients: [f32; 64] = from_fn(|at| dot(&across[at % 8], at / 8).round());
    let mut sorted = coefficients;
    sorted.sort_by(f32::total_cmp);
    let median = f32::midpoint(sorted[31], sorted[32]);
    coefficients.iter().fold(0, |hash, it| hash << 1 | u64::from(*it > median))
}
