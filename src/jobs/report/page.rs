//! Lays the findings out as one page.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytesize::ByteSize;

use super::Findings;
use super::bodies::Body;
use super::counts::Counts;
use super::histogram::Histogram;
use super::html::{Bar, Text, bar_chart, number, percent, section, shares, sheet};

const HOSTS: usize = 10;
const REPEATS: usize = 8;
const THUMBNAILS: usize = 96;
/// Tells the browser to run nothing and request nothing, whatever the page might hold.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";
/// Each class of aspect ratio, with the greatest width over height in it.
const ASPECTS: [(&str, f64); 7] = [
    ("taller than 1:2", 0.499),
    ("1:2 – 3:4", 0.75),
    ("3:4 – 1:1", 0.98),
    ("square", 1.02),
    ("1:1 – 4:3", 1.334),
    ("4:3 – 2:1", 2.0),
    ("wider than 2:1", f64::INFINITY),
];

pub(super) fn render(findings: Findings) -> String {
    let Findings { title, subtitle, total_rows, mut counts, bodies } = findings;
    let (title, subtitle, style) = (Text(&title), Text(&subtitle), include_str!("page.css"));
    let coverage = match counts.rows < total_rows {
        true => format!("a sample of {} of about {} rows", number(counts.rows), number(total_rows)),
        false => "all rows".to_owned(),
    };
    let sampled = format!("of {} sampled", number(bodies.len() as u64));
    let sizes = shares(counts.sizes.bins(round_size), counts.objects);
    let totals = totals(&counts);
    let charts = [
        section("Reasons", "for a missing body", bar_chart("bad", &reasons(&counts))),
        section(
            "Hosts that fail most",
            "and their share of links",
            bar_chart("bad", &hosts(&mut counts)),
        ),
        section("Types", &sampled, bar_chart("", &kinds(&bodies))),
        section("Size", "as stored", bar_chart("", &sizes)),
        section("Shorter side", &format!("in pixels, {sampled}"), bar_chart("", &sides(&bodies))),
        section("Aspect ratio", &sampled, bar_chart("", &aspects(&bodies))),
    ]
    .concat();
    let repeats = section("Most repeated bodies", &sampled, sheet(repeats(&bodies).into_iter()));
    let figures = bodies.iter().take(THUMBNAILS).map(|body| (body, body.label.caption.clone()));
    let thumbnails = section("Sample", "", sheet(figures));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"{POLICY}\">\n\
         <meta name=viewport content=\"width=device-width\"><link rel=icon href=\"data:,\">\n\
         <title>{title}: blobflow report</title>\n<style>{style}</style>\n\
         <header><h1>{title}</h1><p>{subtitle}. The counts cover {coverage}.</p></header>\n\
         <dl>{totals}</dl>\n<div class=charts>{charts}</div>\n{repeats}{thumbnails}</html>\n"
    )
}

fn totals(counts: &Counts) -> String {
    let missing = counts.reasons.values().sum();
    let share = percent(missing, missing + counts.objects);
    let totals = [
        ("Rows", number(counts.rows)),
        ("Bodies", number(counts.objects)),
        ("Bytes", ByteSize(counts.bytes).to_string()),
        ("Failed or filtered", format!("{} ({share})", number(missing))),
        ("Hosts", number(counts.links_by_host.len() as u64)),
    ];
    totals.map(|(name, value)| format!("<div><dt>{name}<dd>{value}</div>")).concat()
}

/// A power of two, such as `4 KiB`.
fn round_size(bytes: u64) -> String {
    ByteSize(bytes).to_string().replace(".0", "")
}

fn largest_first(counts: BTreeMap<String, u64>) -> Vec<(String, u64)> {
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts
}

fn reasons(counts: &Counts) -> Vec<Bar> {
    let links = counts.objects + counts.reasons.values().sum::<u64>();
    shares(largest_first(counts.reasons.clone()), links)
}

fn hosts(counts: &mut Counts) -> Vec<Bar> {
    let worst = std::mem::take(&mut counts.failing_hosts).worst(HOSTS);
    let bars = worst.into_iter().map(|(name, reasons)| {
        let (count, links) = (reasons.values().sum(), counts.links_by_host.get(&name));
        let usual = reasons.iter().max_by_key(|(_, count)| **count).map_or("", |(code, _)| code);
        let remark = format!("{}, {usual}", percent(count, links.copied().unwrap_or(count)));
        Bar { name, count, remark }
    });
    bars.collect()
}

fn kinds(bodies: &[Body]) -> Vec<Bar> {
    let mut kinds = BTreeMap::new();
    bodies.iter().for_each(|body| *kinds.entry(body.kind.to_owned()).or_default() += 1);
    shares(largest_first(kinds), bodies.len() as u64)
}

fn shapes(bodies: &[Body]) -> impl Iterator<Item = (u32, u32)> {
    bodies.iter().filter_map(|body| body.shape)
}

fn sides(bodies: &[Body]) -> Vec<Bar> {
    let mut sides = Histogram::default();
    shapes(bodies).for_each(|(width, height)| sides.add(width.min(height).into()));
    shares(sides.bins(number), shapes(bodies).count() as u64)
}

fn aspects(bodies: &[Body]) -> Vec<Bar> {
    let mut counts = ASPECTS.map(|(name, _)| (name.to_owned(), 0));
    for (width, height) in shapes(bodies) {
        let ratio = f64::from(width) / f64::from(height.max(1));
        counts[ASPECTS.partition_point(|(_, most)| *most < ratio)].1 += 1;
    }
    shares(counts.into(), shapes(bodies).count() as u64)
}

/// The bodies that occur more than once in the sample, most often first, each with a heading.
fn repeats(bodies: &[Body]) -> Vec<(&Body, String)> {
    let mut groups = BTreeMap::new();
    bodies.iter().for_each(|body| groups.entry(body.hash).or_insert((body, 0)).1 += 1);
    let mut groups: Vec<_> = groups.into_values().filter(|(_, count)| *count > 1).collect();
    groups.sort_by_key(|(_, count)| Reverse(*count));
    let headed = groups.into_iter().take(REPEATS).map(|(body, count)| {
        let share = percent(count, bodies.len() as u64);
        (body, format!("{} times ({share}), {}", number(count), ByteSize(body.size)))
    });
    headed.collect()
}
