//! Each kind of stored file is cut, flipped or removed, and commands then run on the table.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use futures::{StreamExt, stream};

use super::fixture::{COMMANDS, Fixture, block_ends, name_of};
use crate::recovery::seeds;

/// A file is of the first kind that its path contains. The last takes locks and markers.
const KINDS: [&str; 17] = [
    "manifest-list-",
    "manifest/",
    "snapshot-",
    "LATEST",
    "EARLIEST",
    "schema-",
    ".blobref",
    ".blob",
    ".parquet",
    "tag-",
    "consumer-",
    "checkpoint-",
    ".takedowns",
    ".lists",
    ".expiry",
    ".commits",
    "",
];

/// What the commands do to the table when it is sound.
struct Sound {
    fixture: Fixture,
    exported: BTreeMap<PathBuf, Vec<u8>>,
    status: serde_json::Value,
    /// The files that none of them removes, apart from blobflow's own records.
    needed: Vec<String>,
}

impl Sound {
    async fn of(fixture: Fixture) -> Self {
        let (copy, mut said) = (fixture.copy(), Vec::new());
        for line in COMMANDS {
            said.push(copy.run(line).await.unwrap());
        }
        copy.check_rows(&COMMANDS.map(|line| (line, true))).await.unwrap();
        let mut needed = fixture.files();
        needed.retain(|it| !it.starts_with("blobflow/") && copy.scratch.in_table(it).exists());
        let status = serde_json::from_str(&said[1]).unwrap();
        Self { fixture, exported: copy.exported(), status, needed }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn seeded_damage_is_named_or_harmless_and_nothing_is_deleted_for_it() {
    let sound = async |is_keyed| Sound::of(Fixture::new(is_keyed).await).await;
    let tables = tokio::join!(sound(false), sound(true));
    let cases = stream::iter(seeds())
        .map(|seed| case(if seed % 2 == 0 { &tables.0 } else { &tables.1 }, seed));
    let failures: Vec<_> =
        cases.buffer_unordered(6).filter_map(async |it| it.err()).collect().await;
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

async fn case(sound: &Sound, seed: u64) -> Result<(), String> {
    let (mut random, table) = (fastrand::Rng::with_seed(seed), sound.fixture.copy());
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for file in sound.fixture.files() {
        kinds.entry(KINDS.iter().position(|kind| file.contains(kind))).or_default().push(file);
    }
    let files = kinds.values().nth(seed as usize / 2 % kinds.len()).unwrap();
    let file = random.choice(files).unwrap();
    let (path, is_sealed) = (table.scratch.in_table(file), random.bool());
    if !is_sealed {
        table.unseal();
    }
    let whole = fs::read(&path).unwrap();
    let (how, at) =
        (["cut", "flipped", "removed"][random.usize(..3)], random.usize(..whole.len().max(1)));
    let damaged = match how {
        "cut" if file.starts_with("manifest/") && random.bool() => {
            Some(whole[..block_ends(&whole)[0]].to_vec())
        }
        "cut" => Some(whole[..at].to_vec()),
        "flipped" => {
            Some(whole.iter().enumerate().map(|(n, it)| if n == at { !it } else { *it }).collect())
        }
        _ => None,
    };
    damaged.as_ref().map_or_else(|| fs::remove_file(&path), |it| fs::write(&path, it)).unwrap();
    let fail = |what: String| {
        format!("seed {seed}, {file} {how} ({at} of {}), sealed: {is_sealed}: {what}", whole.len())
    };
    // These have no checksum, so a flip can give other values and no error.
    let is_unchecked = how == "flipped"
        && (file.ends_with(".parquet") || file.starts_with("manifest/") && !is_sealed);

    // Up to seed 200 there is time for three commands, of which one is there to delete files.
    let (deleting, others): (Vec<_>, Vec<_>) =
        COMMANDS.into_iter().partition(|it| it.starts_with("clean") || it.starts_with("expire"));
    let chosen = [random.choose_multiple(deleting, 1), random.choose_multiple(others, 2)].concat();
    let mut ran = Vec::new();
    for line in COMMANDS.into_iter().filter(|it| seed >= 200 || chosen.contains(it)) {
        let result = table.run(line).await;
        let is_right = match (&result, line.split(' ').next().unwrap()) {
            _ if is_unchecked => true,
            (Err(said), _) => said.contains(name_of(file)),
            (Ok(_), "export") => table.exported() == sound.exported,
            (Ok(said), "status") => {
                let status: serde_json::Value = serde_json::from_str(said).unwrap();
                ["rows", "columns"].iter().all(|it| status[it] == sound.status[it])
            }
            _ => true,
        };
        if !is_right {
            return Err(fail(format!("{line}: {result:?}")));
        }
        ran.push((line, result.is_ok()));
    }

    // Removing one of these is how a user lets go of what it keeps.
    let is_released = how == "removed" && (file.starts_with("tag") || file.starts_with("consumer"));
    if fs::read(&path).ok() == damaged {
        fs::write(&path, &whole).unwrap();
    }
    if let Some(gone) =
        sound.needed.iter().find(|it| !is_released && !table.scratch.in_table(it).exists())
    {
        return Err(fail(format!("{gone} was deleted by one of {ran:?}")));
    }
    table
        .check_rows(&ran)
        .await
        .or_else(|it| if is_unchecked { Ok(()) } else { Err(fail(format!("{it} after {ran:?}"))) })
}
