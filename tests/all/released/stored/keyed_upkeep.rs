//! A primary-key table with the same history as the table of `upkeep`.

use super::site::Site;
use super::upkeep::{assert_whole, resume_with, write_with};

pub async fn write(site: &Site) {
    write_with(site, "--primary-key id").await;
}

pub async fn resume(site: &Site) {
    resume_with(site, "--primary-key id").await;
    let rows = site.rows(true).await;
    assert_whole(&rows, &Vec::from_iter(rows.iter().map(|row| site.resolve(&row["blob"]))));
}
