//! Converts pixels to sRGB.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use qcms::{DataType, Intent, Profile, Transform};

use crate::pixels::{Color, Pixels, multiply};

/// Preparing a profile can take longer than the image, and most images carry one of a few.
const REMEMBERED_PROFILES: usize = 8;

/// An ICC profile, the pixels that it describes, and their conversion if they need one.
type Prepared = (Vec<u8>, Color, Option<Rc<Transform>>);

thread_local! {
    /// The most recently used comes first.
    static PREPARED: RefCell<VecDeque<Prepared>> = const { RefCell::new(VecDeque::new()) };
}

/// The result is never CMYK. As in a browser, a profile that is broken or does not fit is ignored.
pub(crate) fn to_srgb(mut pixels: Pixels, profile: Option<&[u8]>) -> Pixels {
    match (profile.and_then(|profile| conversion(profile, pixels.color)), pixels.color) {
        (None, Color::Cmyk) => return pixels.map_to_rgb(|ink, black| multiply(!ink, !black)),
        (None, _) => {}
        (Some(conversion), Color::Rgb | Color::Rgba) => conversion.apply(&mut pixels.data),
        (Some(conversion), Color::Grey) => {
            let (greys, mut rgb) = (Vec::from_iter(0..=u8::MAX), [[0; 3]; 256]);
            conversion.convert(&greys, rgb.as_flattened_mut());
            pixels.data.iter_mut().for_each(|grey| *grey = rgb[usize::from(*grey)][1]);
        }
        (Some(conversion), Color::Cmyk) => {
            let mut rgb = Pixels::filled(pixels.size, Color::Rgb, 0);
            conversion.convert(&pixels.data, &mut rgb.data);
            return rgb;
        }
    }
    pixels
}

pub(crate) fn ycbcr_to_rgb(pixel: &mut [u8; 3]) {
    let [y, cb, cr] = pixel.map(f32::from);
    let (cb, cr) = (cb - 128.0, cr - 128.0);
    *pixel = [1.402 * cr, -0.344 * cb - 0.714 * cr, 1.772 * cb].map(|it| (y + it + 0.5) as u8);
}

fn conversion(profile: &[u8], color: Color) -> Option<Rc<Transform>> {
    PREPARED.with_borrow_mut(|prepared| {
        let known = prepared.iter().position(|it| it.1 == color && it.0 == profile);
        let entry = known.and_then(|at| prepared.remove(at));
        let entry = entry.unwrap_or_else(|| (profile.to_vec(), color, prepare(profile, color)));
        prepared.truncate(REMEMBERED_PROFILES - 1);
        prepared.push_front(entry);
        prepared[0].2.clone()
    })
}

fn prepare(profile: &[u8], color: Color) -> Option<Rc<Transform>> {
    let (space, from, to) = match color {
        Color::Grey => (b"GRAY", DataType::Gray8, DataType::RGB8),
        Color::Rgb => (b"RGB ", DataType::RGB8, DataType::RGB8),
        Color::Rgba => (b"RGB ", DataType::RGBA8, DataType::RGBA8),
        Color::Cmyk => (b"CMYK", DataType::CMYK, DataType::RGB8),
    };
    if profile.get(16..20)? != space {
        return None;
    }
    let (source, mut srgb) = (Profile::new_from_slice(profile, false)?, Profile::new_sRGB());
    srgb.precache_output_transform();
    let conversion = Transform::new_to(&source, &srgb, from, to, Intent::Perceptual)?;
    (color != Color::Rgb || changes_colors(&conversion)).then(|| conversion.into())
}

/// Whether a conversion from RGB does more than round. Most profiles are some spelling of sRGB.
fn changes_colors(conversion: &Transform) -> bool {
    let grid = (0..512_u16).flat_map(|n| [n / 64, n / 8 % 8, n % 8].map(|step| step as u8 * 36));
    let mut converted: Vec<_> = grid.clone().collect();
    conversion.apply(&mut converted);
    grid.zip(converted).any(|(before, after)| before.abs_diff(after) > 2)
}
