//! Claims for the lists of jobs that ran before their dataset had a log.

use std::collections::HashMap;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::claim::{Claim, Claimant, Reach};
use super::position::{Entry, FilesPosition, Stage};
use crate::finding::{Fingerprint, FolderColumns};
use crate::formats::{Format, Outline, Part};

/// A claim on each list in `position`, with its id and the shard's reach. Every shard of the job
/// comes to the same ids. A position from after the log gives none.
pub(super) fn claims_in(position: &FilesPosition, by: &Claimant) -> Vec<(u64, Claim, Reach)> {
    let part = Part { shard: position.file_shard(), columns: position.choice.read_columns() };
    let mut alike = HashMap::<_, u64>::new();
    let claim = |(file, entry): (&String, &Entry)| {
        let (Fingerprint { size, digest, .. }, format) =
            (entry.fingerprint, Format::of_path(Path::new(file)));
        let part = format.is_none_or(|it| it == Format::Parquet).then(|| part.clone());
        let partition =
            FolderColumns::default().enter(Path::new(file).parent().unwrap_or(Path::new("")));
        let kind = format!("{} {size} {partition}", by.job);
        // Each shard has a digest of its own for a Parquet file, so they number those instead.
        let tag = match &part {
            Some(part) if part.shard.count > 1 => {
                *alike.entry(kind.clone()).and_modify(|it| *it += 1).or_default()
            }
            _ => digest,
        };
        let reach = match entry.stage {
            // In a compressed file, the offset may lie beyond the stored size.
            Stage::Reading(cursor) => {
                Reach { offset: cursor.place.offset.min(size), has_ended: false }
            }
            _ => Reach::end(size),
        };
        let text =
            (format != Some(Format::Parquet)).then(|| Outline { size, digest, marks: vec![] });
        let (by, file, stored) = (by.clone(), file.clone(), Some((size, digest)));
        let claim = Claim { by, file, stored, part, text, deal: digest, ..Claim::default() };
        (xxh3_64(format!("{kind} {tag}").as_bytes()), claim, reach)
    };
    position.files().iter().filter(|_| position.reaches.is_none()).map(claim).collect()
}
