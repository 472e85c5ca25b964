//! The random crop and flip of an image for training.

use crate::layout::{Rect, Size};

/// A crop is at most this many times as wide as it is high, and the other way round.
const MOST_RATIO: f64 = 4.0 / 3.0;
const TRIES: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Augment {
    /// The least share of the area that a crop keeps, if there is a crop.
    pub least_area: Option<f64>,
    pub flips: bool,
    pub seed: u64,
}

impl Augment {
    /// The part to keep, with the distribution of torchvision's `RandomResizedCrop`.
    pub fn crop(&self, size: Size) -> Option<Rect> {
        let (least, mut nth) = (self.least_area?, 0);
        let mut uniform = || {
            nth += 1;
            self.uniform(nth)
        };
        let shape = size.width as f64 / size.height as f64;
        for _ in 0..TRIES {
            let area = least + (1.0 - least) * uniform();
            let ratio = MOST_RATIO.powf(2.0 * uniform() - 1.0);
            let (width, height) = ((area * ratio / shape).sqrt(), (area * shape / ratio).sqrt());
            if width <= 1.0 && height <= 1.0 {
                let (left, top) = ((1.0 - width) * uniform(), (1.0 - height) * uniform());
                return Some(part(left, top, width, height));
            }
        }
        let (width, height) = ((MOST_RATIO / shape).min(1.0), (MOST_RATIO * shape).min(1.0));
        Some(part((1.0 - width) / 2.0, (1.0 - height) / 2.0, width, height))
    }

    pub fn is_flipped(&self) -> bool {
        self.flips && self.uniform(0) < 0.5
    }

    /// The seed's `nth` number from 0 to below 1.
    fn uniform(&self, nth: u64) -> f64 {
        (blobflow_columns::order::derive_seed(self.seed, nth) >> 11) as f64 / (1_u64 << 53) as f64
    }
}

fn part(left: f64, top: f64, width: f64, height: f64) -> Rect {
    Rect { left, top, right: (left + width).min(1.0), bottom: (top + height).min(1.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crop_keeps_to_its_area_and_ratio_and_half_are_flipped() {
        let all = (0..1000).map(|seed| Augment { least_area: Some(0.25), flips: true, seed });
        let (mut areas, mut flipped) = (Vec::new(), 0);
        for augment in all {
            for size in [Size::new(400, 300), Size::new(10, 900)] {
                let crop = augment.crop(size).unwrap();
                let ratio = crop.width() * size.width as f64 / (crop.height() * size.height as f64);
                assert!((0.749..1.334).contains(&ratio) && crop.left >= 0.0 && crop.top >= 0.0);
                areas.extend((size.width == 400).then(|| crop.width() * crop.height()));
            }
            flipped += u32::from(augment.is_flipped());
        }
        areas.sort_by(f64::total_cmp);
        assert!((0.25..0.26).contains(&areas[0]) && areas[999] > 0.9, "{areas:?}");
        assert!((450..550).contains(&flipped));
    }
}
