//! Snapshots whose files are still to be collected, as JSON files in `blobflow/.expiry/`.
//!
//! | File | Holds |
//! |---|---|
//! | `expired-RANDOM` | The snapshots that one expiry removed |
//! | `held-HASH` | A snapshot that only a tag or branch keeps. It is collected once that is gone |

use blobflow_runtime::BoxError;
use xxhash_rust::xxh3::xxh3_128;

use crate::Table;
use crate::base::fault::damaged;
use crate::metadata::needed::Roots;

const FOLDER: &str = ".expiry";
const EXPIRED: &str = "expired-";
pub(super) const HELD: &str = "held-";

pub(super) fn path(table: &Table, name: &str) -> String {
    table.own_path(&format!("{FOLDER}/{name}"))
}

pub(super) fn held_name(snapshot: &Roots) -> String {
    format!("{HELD}{:032x}", xxh3_128(snapshot.delta.as_bytes()))
}

pub(super) async fn names(table: &Table) -> Result<Vec<String>, BoxError> {
    let names = table.list_own(FOLDER).await?.into_iter();
    Ok(names.filter(|name| name.starts_with(EXPIRED) || name.starts_with(HELD)).collect())
}

/// Gives nothing if another expiry has finished with the file.
pub(super) async fn read(table: &Table, name: &str) -> Result<Vec<Roots>, BoxError> {
    let json = table.read_own(&format!("{FOLDER}/{name}")).await?;
    let parsed = json.map(|json| serde_json::from_slice(&json)).transpose();
    Ok(parsed.map_err(|_| damaged(&path(table, name)))?.unwrap_or_default())
}

pub(super) async fn add_expired(table: &Table, snapshots: &[Roots]) -> Result<(), BoxError> {
    write(table, &format!("{EXPIRED}{}", uuid::Uuid::new_v4()), snapshots).await
}

pub(super) async fn write(table: &Table, name: &str, snapshots: &[Roots]) -> Result<(), BoxError> {
    Ok(table.write_whole(&path(table, name), serde_json::to_vec(snapshots)?).await?)
}
