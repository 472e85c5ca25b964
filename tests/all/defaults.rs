//! What a dataset remembers, keeps and keeps out with no flag.

mod addresses;
mod rules;
mod samples;
pub mod site;
mod takedowns;
mod upserts;

use serde_json::Value;
use sha2::{Digest, Sha256};

use self::site::Site;
use crate::support::{Cell, Scratch};

const NULLS: &str = "--null-on-missing --null-on-fetch-failure";

/// Gives all that the command printed.
async fn run(scratch: &Scratch, arguments: &str, code: i32) -> String {
    let (out, log) = scratch.run(&arguments.split_whitespace().collect::<Vec<_>>(), code).await;
    out + &log
}

async fn summary(scratch: &Scratch, arguments: &str) -> Value {
    let arguments: Vec<_> = arguments.split_whitespace().chain(["--json"]).collect();
    serde_json::from_str(&scratch.run(&arguments, 0).await.0).unwrap()
}

/// Writes a list whose lines are separated by spaces, and in which `@` stands for the site.
fn list(scratch: &Scratch, site: &Site, name: &str, lines: &str) {
    let lines = lines.split_whitespace().map(|line| line.replace('@', &site.url("")) + "\n");
    scratch.write(name, lines.collect::<String>());
}

/// What a site serves at `path`.
fn body(path: &str) -> Cell {
    Cell::Bytes(site::body(path))
}

fn sha256(path: &str) -> String {
    format!("{:x}", Sha256::digest(site::body(path)))
}

/// The reason's code in each cell of an error column, or an empty text.
fn codes(cells: impl IntoIterator<Item = Cell>) -> Vec<String> {
    let code = |cell| match cell {
        Cell::Null => String::new(),
        error => Cell::text(&error).split(':').next().unwrap().to_owned(),
    };
    cells.into_iter().map(code).collect()
}
