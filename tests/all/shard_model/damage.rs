//! Cuts, flips or removes each kind of file of a shard folder.

use std::fs;
use std::path::{Path, PathBuf};

use blobflow::export::OutputFormat::{Files, WebDataset};
use blobflow::prelude::Outcome;
use fastrand::Rng;

use super::for_each_seed;
use super::script::{Fate, Script};
use super::world::{FORMATS, Place, Task, World};
use crate::support::files_in;

/// A part of the path of each kind of file.
const KINDS: [&str; 9] = [
    "draft-",
    "draft-",
    "shard-000000",
    "shard-000000.parquet",
    "skipped-",
    "rules.json",
    "checkpoint-",
    "state/",
    "metadata",
];

fn contents(files: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    files.iter().map(|file| fs::read(file).ok()).collect()
}

/// `None` removes the file.
fn put(file: &Path, bytes: &Option<Vec<u8>>) {
    match bytes {
        Some(bytes) => fs::write(file, bytes).unwrap(),
        None => fs::remove_file(file).unwrap(),
    }
}

/// Leaves published files of each kind, and drafts.
async fn begin(world: &World) {
    let hurried = Task { is_hurried: true, ..Task::default() };
    if world.is_export {
        world.offer(5);
        world.run(Task::default()).await.unwrap();
        world.spawn(hurried, &Script::new("export.rename", 0, Fate::Kill)).await.unwrap().ok();
        return;
    }
    for rows in [4, 5, 6] {
        world.offer(rows);
        world.run(hurried).await.unwrap();
    }
    world.offer(10);
    world.run(Task { stops_at: Some(8), ..hurried }).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn seeded_damage_gives_the_right_result_or_names_the_file() {
    for_each_seed(|rig, seed| async move {
        let (mut random, kind) = (Rng::with_seed(seed), KINDS[seed as usize % KINDS.len()]);
        let format = if kind == "metadata" { Files } else { FORMATS[random.usize(..4)] };
        let mut world = World::new(rig, Place::Folder, format);
        let is_of_both = !["shard-000000.parquet", "skipped-", "rules.json"].contains(&kind);
        world.is_export = is_of_both && random.u8(..3) == 0;
        begin(&world).await;

        let (out, mut files) = (world.output(), files_in(world.output()));
        files.sort();
        let of_kind = files.iter().filter(|it| it.to_string_lossy().contains(kind));
        // An export to plain files has no shard.
        let Some(file) = random.choice(of_kind.cloned().collect::<Vec<_>>()) else {
            return assert!(world.is_export && format == Files, "no {kind}");
        };
        let whole = fs::read(&file).unwrap();
        let (mut bytes, at) = (whole.clone(), random.usize(..whole.len().max(1)));
        let damaged = match seed as usize / KINDS.len() % 3 {
            0 if !bytes.is_empty() => Some((bytes[at] ^= 1 << random.u8(..8), bytes).1),
            1 => Some(bytes[..at].to_vec()),
            _ => None,
        };
        put(&file, &damaged);
        let name = file.strip_prefix(&out).unwrap().to_str().unwrap();

        let (retries, skips_existing) =
            [(true, false), (false, true), (false, false)][random.usize(..3)];
        let task = Task { retries, skips_existing, is_hurried: true, ..Task::default() };
        if retries {
            world.revive();
        }
        files.retain(|it| !it.to_string_lossy().contains("state/"));
        let (before, rows) = (contents(&files), world.offer(11));
        let ending = world.run(task).await;
        let is_left = fs::read(&file).ok() == damaged;
        let is_index =
            name.ends_with(".parquet") && (format == WebDataset || name.starts_with("__"));
        if let Err(error) = &ending {
            assert!(error.contains(name) && is_left, "{name}: {error}");
        } else {
            // A checksum does not cover its own name, nor the end of the last line.
            let name_of_sum = if is_index { "crc32 of this file: " } else { "blobflow.checksum" };
            let is_harmless =
                damaged.as_ref().is_some_and(|bytes| match bytes.len() == whole.len() {
                    true => !String::from_utf8_lossy(bytes).contains(name_of_sum),
                    false => whole[at..] == *b"\n",
                });
            let is_read = !world.is_export && is_index && (retries || skips_existing);
            assert!(is_harmless || !(is_read || kind == "rules.json"), "{name} went unnoticed");
        }
        for ((path, old), new) in files.iter().zip(before).zip(contents(&files)) {
            // Other drafts may be published.
            let may_go = path.to_string_lossy().contains("draft-");
            assert!(new.is_some() || old.is_none() || may_go, "{name}: {path:?} was deleted");
        }
        // What no run reads is not mended either.
        if ending.is_err() || (is_left && !name.contains("draft-") && !name.contains("state/")) {
            put(&file, &Some(whole));
        }
        if ending.is_err() {
            assert_eq!(world.run(task).await, Ok(Outcome::Finished), "{name}");
        }
        world.assert_complete(rows, retries);
    })
    .await;
}
