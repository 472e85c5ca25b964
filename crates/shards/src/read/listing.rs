//! Finds the shards of a folder, and their index files.

use std::collections::BTreeMap;

use blobflow_storage::Folder;

use super::{Unreadable, unreadable};
use crate::format::layout::{HIDDEN_INDEX, INDEX_FOLDER, METADATA, PIECES, SKIPPED_FOLDER};

/// The folders that hold the state of an export of plain files.
const FLAT_EXPORTS: [&str; 2] = [".blobflow-files", ".blobflow-folder"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Container {
    Tar,
    Parquet,
    Files,
    /// Only its index is left.
    Gone,
}

pub(crate) struct ShardFile {
    /// Such as `shard-3of16-000000`.
    pub stem: String,
    /// That of its file or folder, which is `.` for plain files at the top.
    pub name: String,
    pub container: Container,
    pub index: Option<String>,
}

pub(crate) struct Listing {
    /// Sorted by the process that wrote them, and then by number.
    pub shards: Vec<ShardFile>,
    /// The index files that list only skipped rows.
    pub skipped: Vec<String>,
}

/// A stem's start, which names the process that wrote it, and its number.
fn series_of(stem: &str) -> Option<(&str, u64)> {
    let (start, number) = stem.rsplit_once('-').filter(|_| stem.starts_with("shard-"))?;
    Some((start, number.parse().ok()?))
}

impl Listing {
    pub fn of(folder: &Folder, version: Option<&str>) -> Result<Self, Unreadable> {
        let list = |name| folder.list(name).map_err(|it| unreadable(folder, name)(it.cause));
        let has = |name: &str| folder.has(name).map_err(|it| unreadable(folder, name)(it.cause));
        let in_folder = |subfolder: &'static str| {
            let names = list(subfolder)?.into_iter().filter(|it| it.ends_with(".parquet"));
            Ok::<Vec<_>, Unreadable>(names.map(|name| format!("{subfolder}/{name}")).collect())
        };
        let (mut indexes, mut skipped) = (in_folder(INDEX_FOLDER)?, in_folder(SKIPPED_FOLDER)?);
        let home = if indexes.is_empty() { HIDDEN_INDEX } else { INDEX_FOLDER };
        if indexes.is_empty() {
            indexes = in_folder(home)?;
        }
        let stem_of = |path: &str| {
            path.rsplit('/').next().unwrap_or(path).trim_end_matches(".parquet").to_owned()
        };
        let lasts: Option<BTreeMap<_, _>> =
            version.map(|it| it.split(',').filter_map(series_of).collect());
        let is_wanted = |stem: &str| {
            series_of(stem)
                .is_some_and(|(start, n)| lasts.as_ref().is_none_or(|it| it.get(start) >= Some(&n)))
        };
        // Each shard of a flat folder leaves a piece of its `metadata.jsonl`.
        let pieces = list(PIECES)?
            .into_iter()
            .filter_map(|it| Some(format!("shard-{}", it.strip_suffix(".jsonl")?)));
        let pieces: Vec<_> = pieces.filter(|stem| is_wanted(stem)).collect();
        let has_pieces = !pieces.is_empty() || has(METADATA)?;
        // Such a folder may hold millions of files, so it is listed only if its index will not do.
        let has_index =
            |stem: &str| indexes.binary_search(&format!("{home}/{stem}.parquet")).is_ok();
        let is_indexed =
            has_pieces && has_index("shard-000000") && pieces.iter().all(|it| has_index(it));
        let top = if is_indexed { Vec::new() } else { list("")? };
        let has_tars = top.iter().any(|it| it.ends_with(".tar") || it.starts_with("skipped-"));

        let mut shards = BTreeMap::new();
        for name in &top {
            let (stem, container) = match name.split_once('.') {
                Some((_, "parquet")) if has_tars => {
                    indexes.push(name.clone());
                    continue;
                }
                Some((stem, "parquet")) => (stem, Container::Parquet),
                Some((stem, "tar")) => (stem, Container::Tar),
                Some(_) => continue,
                None => (&**name, Container::Files),
            };
            if series_of(stem).is_some() && !has_pieces {
                let (stem, name) = (stem.to_owned(), name.clone());
                shards.insert(stem.clone(), ShardFile { stem, name, container, index: None });
            }
        }
        let is_flat =
            has_pieces || (shards.is_empty() && top.iter().any(|it| FLAT_EXPORTS.contains(&&**it)));
        for index in indexes {
            let stem = stem_of(&index);
            if stem.starts_with("skipped-") {
                skipped.push(index);
            } else if series_of(&stem).is_some() && is_flat == is_indexed {
                let (name, container) = if is_flat {
                    (".".into(), Container::Files)
                } else {
                    (stem.clone(), Container::Gone)
                };
                let new = ShardFile { stem: stem.clone(), name, container, index: None };
                shards.entry(stem).or_insert(new).index = Some(index);
            }
        }
        let mut all = Vec::new();
        for shard in shards.into_values() {
            // A folder of files is whole once it has its last file.
            let is_whole = shard.index.is_some()
                || shard.container != Container::Files
                || has(&format!("{}/{METADATA}", shard.name))?;
            all.extend(is_whole.then_some(shard));
        }
        if is_flat && !is_indexed && top.iter().any(|it| !it.starts_with(['.', '_'])) {
            let (stem, name) = ("shard-000000".into(), ".".into());
            all.push(ShardFile { stem, name, container: Container::Files, index: None });
        }
        all.sort_by(|one, other| series_of(&one.stem).cmp(&series_of(&other.stem)));
        all.retain(|shard| is_wanted(&shard.stem));
        Ok(Self { shards: all, skipped })
    }

    fn series(&self) -> impl Iterator<Item = &[ShardFile]> {
        let start =
            |shard: &ShardFile| shard.stem.rfind('-').map(|end| shard.stem[..end].to_owned());
        self.shards.chunk_by(move |one, next| start(one) == start(next))
    }

    /// The last stem of each process.
    pub fn last_stems(&self) -> String {
        let lasts = self.series().filter_map(|all| Some(&*all.last()?.stem));
        lasts.collect::<Vec<_>>().join(",")
    }

    /// For each gap in the numbers, its first stem.
    pub fn gaps(&self) -> Vec<String> {
        let mut gaps = Vec::new();
        for all in self.series() {
            let mut next = 0;
            for (start, number) in all.iter().filter_map(|it| series_of(&it.stem)) {
                gaps.extend((number > next).then(|| format!("{start}-{next:06}")));
                next = number.saturating_add(1);
            }
        }
        gaps
    }
}
