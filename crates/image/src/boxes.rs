//! Reads the boxes to blur from a row.

use arrow_array::Array;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use serde_json::from_str;

use crate::layout::Rect;

/// Face detectors report boxes that reach a little past the edge. A number further out is taken for
/// a position in pixels, which would blur the wrong place.
const OVERHANG: f64 = 0.1;

type Corners = [f64; 4];

type Boxes = Option<Vec<Corners>>;

/// The boxes for the element at `position`, from a column of one row.
pub(crate) fn read(column: &dyn Array, position: usize) -> Result<Vec<Rect>, String> {
    // Arrow prints every kind of list as JSON, so one parser reads both lists and text.
    let options = FormatOptions::new().with_null("null");
    let text = ArrayFormatter::try_new(column, &options).and_then(|it| it.value(0).try_to_string());
    let text = text.map_err(|error| format!("cannot be read: {error}"))?;
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    // An untagged enum would fail on fractions: `paimon` turns on serde_json's `arbitrary_precision`.
    let for_each_element = || from_str::<Vec<Boxes>>(&text).ok();
    let boxes = if let Ok(boxes) = from_str::<Boxes>(&text) {
        boxes
    } else if let Ok(corners) = from_str(&text) {
        Some(vec![corners])
    } else if let Some(all) = for_each_element().filter(|all| all.iter().any(Option::is_some)) {
        all.into_iter().nth(position).ok_or("has no list of boxes for this element")?
    } else {
        return Err("is no list of boxes such as [[0.1, 0.2, 0.3, 0.4]]".into());
    };
    boxes.into_iter().flatten().map(to_rect).collect()
}

fn to_rect(corners: Corners) -> Result<Rect, String> {
    let [left, top, right, bottom] = corners;
    let is_in_range = corners.iter().all(|it| (-OVERHANG..=1.0 + OVERHANG).contains(it));
    match is_in_range && left <= right && top <= bottom {
        true => Ok(Rect { left, top, right, bottom }),
        false => Err(format!("has {corners:?}, which is not [xmin, ymin, xmax, ymax] from 0 to 1")),
    }
}
