//! The pieces of the page. All text from a table or a list passes through [`Text`].

use std::fmt::{self, Display, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::bodies::Body;

/// Text that is escaped for an element's content or a quoted attribute.
pub(super) struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' | '<' | '>' | '"' | '\'' => write!(out, "&#{};", u32::from(letter)),
            _ if letter.is_control() => out.write_char(' '),
            _ => out.write_char(letter),
        })
    }
}

/// A number with commas between its thousands.
pub(super) fn number(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A titled section around `content`, which is HTML. Without content there is no section.
pub(super) fn section(title: &str, note: &str, content: String) -> String {
    if content.is_empty() {
        return content;
    }
    format!("<section><h2>{} <small>{}</small></h2>{content}</section>\n", Text(title), Text(note))
}

/// One line of a bar chart.
pub(super) struct Bar {
    pub name: String,
    pub count: u64,
    pub remark: String,
}

/// A bar for each count, with its share of `whole` as the remark.
pub(super) fn shares(counts: Vec<(String, u64)>, whole: u64) -> Vec<Bar> {
    let bar = |(name, count)| Bar { name, count, remark: percent(count, whole) };
    counts.into_iter().map(bar).collect()
}

pub(super) fn bar_chart(class: &str, bars: &[Bar]) -> String {
    let Some(longest) = bars.iter().map(|bar| bar.count).max().filter(|it| *it > 0) else {
        return String::new();
    };
    let row = |Bar { name, count, remark }: &Bar| {
        let (name, width, remark) = (Text(name), percent(*count, longest), Text(remark));
        format!(
            "<tr><th>{name}<td class=bar><i style=\"width:{width}\"></i><td>{}<td>{remark}",
            number(*count)
        )
    };
    format!("<table class=\"{class}\">{}</table>", bars.iter().map(row).collect::<String>())
}

/// A grid of thumbnails, each with a heading and its URL.
pub(super) fn sheet<'a>(figures: impl Iterator<Item = (&'a Body, String)>) -> String {
    let figure = |(body, heading): (&Body, String)| {
        let picture = match &body.thumbnail {
            Some(jpeg) => {
                format!(
                    "<img alt=\"\" src=\"data:image/jpeg;base64,{}\">",
                    BASE64_STANDARD.encode(jpeg)
                )
            }
            None => Text(body.kind).to_string(),
        };
        let (heading, url) = (Text(&heading), Text(&body.label.url));
        format!(
            "<figure><div>{picture}</div><figcaption><p title=\"{heading}\">{heading}</p>\
             <small title=\"{url}\">{url}</small></figcaption></figure>\n"
        )
    };
    let figures: String = figures.map(figure).collect();
    if figures.is_empty() { figures } else { format!("<div class=sheet>{figures}</div>") }
}
