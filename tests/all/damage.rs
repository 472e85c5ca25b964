//! Damage is noticed before anything rests on it.

mod fixture;
mod seeded;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blobflow::arrow::array::{ArrayRef, StructArray};
use blobflow::arrow::schema::Field;
use blobflow::inspect::Inspector;
use blobflow::lookup::{LookupJoin, Resolver};
use blobflow::runtime::Job;
use blobflow::source::{Iter, TableSource};
use futures::TryStreamExt;

use self::fixture::{COMMANDS, Fixture, block_ends, command, name_of};
use crate::lookup_support::{Warehouse, ids};
use crate::support::{Cell, Scratch, batch, text};

fn flip(file: &std::path::Path, content: &[u8]) {
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(content.len()).position(|it| it == content).unwrap();
    bytes[at] ^= 1;
    fs::write(file, bytes).unwrap();
}

async fn assert_refused(table: &Fixture, commands: &[&str], name: &str) {
    let before = table.files();
    for line in commands {
        let said = table.run(command(line)).await.expect_err(line);
        assert!(said.contains(name), "{line} does not name {name}: {said}");
    }
    let mut kept = before.iter().filter(|it| !it.starts_with("blobflow/"));
    assert!(kept.all(|it| table.scratch.in_table(it).exists()));
}

fn list_in(table: &Fixture, snapshot: u32, key: &str) -> String {
    let json = fs::read(table.scratch.in_table(&format!("snapshot/snapshot-{snapshot}"))).unwrap();
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    format!("manifest/{}", json[key].as_str().unwrap())
}

#[tokio::test]
async fn a_manifest_or_list_that_is_cut_between_blocks_is_never_taken_for_a_shorter_one() {
    let sound = Fixture::new(false).await;
    let is_manifest = |it: &String| it.starts_with("manifest/") && !it.contains("list");
    let readers = ["verify", "export", "clean", "compact", "expire"];
    let cases = [
        (sound.files().into_iter().rfind(is_manifest).unwrap(), &readers[..]),
        (list_in(&sound, 4, "baseManifestList"), &["export", "expire", "ingest"]),
        (list_in(&sound, 4, "deltaManifestList"), &["export", "clean", "expire", "ingest"]),
        // An erasure, which leaves the number of rows as it was.
        (list_in(&sound, 3, "deltaManifestList"), &["clean"]),
    ];
    for ((file, commands), is_sealed) in cases.iter().flat_map(|it| [(it, true), (it, false)]) {
        let table = sound.copy();
        if !is_sealed {
            table.unseal();
        }
        let whole = fs::read(table.scratch.in_table(file)).unwrap();
        fs::write(table.scratch.in_table(file), &whole[..block_ends(&whole)[0]]).unwrap();
        assert_refused(&table, commands, name_of(file)).await;
    }
}

#[tokio::test]
async fn every_flip_in_a_manifest_of_ours_is_noticed() {
    let table = Fixture::new(false).await;
    let scan = blobflow_table::TableScan::open(&table.scratch.table()).await.unwrap();
    let file =
        table.files().into_iter().rfind(|it| it.starts_with("manifest/") && !it.contains("list"));
    let file = table.scratch.in_table(&file.unwrap());
    let whole = fs::read(&file).unwrap();
    for at in (0..whole.len()).step_by(23) {
        fs::write(&file, [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat()).unwrap();
        let error = scan.plan_whole(4).await.map(drop).unwrap_err().to_string();
        assert!(error.contains(name_of(&file)), "{at}: {error}");
    }
}

#[tokio::test]
async fn clean_takes_no_file_for_garbage_while_one_that_the_table_names_is_gone() {
    let table = Fixture::new(false).await;
    let file = table.files().into_iter().rfind(|it| it.ends_with(".parquet")).unwrap();
    // As if a manifest with no seal had a flip in that name.
    let other = file.replace(".parquet", ".parquey");
    fs::rename(table.scratch.in_table(&file), table.scratch.in_table(&other)).unwrap();
    assert_refused(&table, &["clean"], name_of(&file)).await;
}

#[tokio::test]
async fn no_command_hands_on_or_copies_a_blob_whose_crc_is_wrong() {
    for is_keyed in [false, true] {
        let table = Fixture::new(is_keyed).await;
        let holds =
            |it: &std::path::PathBuf| fs::read(it).unwrap().windows(6).any(|it| it == b"body 6");
        let file = table.scratch.files(".blob").into_iter().find(holds).unwrap();
        flip(&file, b"body 6");
        assert_refused(&table, &["export", "report", "erase"], name_of(&file)).await;
        let said = table.run("verify").await.unwrap_err();
        assert_eq!(
            Vec::from_iter(said.lines().filter(|it| it.starts_with("  row"))),
            ["  row     id=6"]
        );
        table.scratch.write("six.txt", "6\n");
        for line in [
            "erase --column id --values six.txt",
            "erase --column id --values six.txt --lift",
            "retry --reason erased --allow-files BODIES",
            command("erase"),
            "verify",
        ] {
            table.run(line).await.unwrap();
        }
        table.run(command("export")).await.unwrap();
        assert!(table.exported()[std::path::Path::new("6.bin")].starts_with(b"body 6;"));
    }
}

#[tokio::test]
async fn readers_check_the_record_of_a_blob_in_each_layout() {
    for column in ["image", "frames", "sizes"] {
        let warehouse = Warehouse::new();
        warehouse.write(0..3, "a").await;
        let source = || TableSource::new(warehouse.table.clone());
        let rows = warehouse.read(source().blob_as_descriptor(true)).await.unwrap();
        let value =
            blobflow_table::descriptors(rows[0].column_by_name(column).unwrap(), 1).unwrap();
        let blob = value.elements().last().unwrap();
        let file = std::path::Path::new(blob.uri());
        flip(file, b"a1;a1;");

        let resolver = Resolver::open(&warehouse.table).await.unwrap();
        let join = LookupJoin::left(warehouse.table.clone()).on("id", "id");
        let streamed = resolver.stream(blob).await.unwrap().try_collect::<Vec<_>>().await;
        for error in [
            resolver.read(blob).await.map(drop).unwrap_err().to_string(),
            streamed.map(drop).unwrap_err().to_string(),
            warehouse.read(source()).await.map(drop).unwrap_err().to_string(),
            warehouse.join(join, ids(0..3)).await.map(drop).unwrap_err().to_string(),
        ] {
            assert!(error.contains(name_of(file)) && error.contains("CRC"), "{column}: {error}");
        }
        let other =
            blobflow_table::descriptors(rows[0].column_by_name(column).unwrap(), 2).unwrap();
        assert_eq!(resolver.read(other.elements().last().unwrap()).await.unwrap(), "a2;");
    }
}

#[tokio::test]
async fn a_sink_that_fetches_descriptors_gives_no_damage_a_new_crc() {
    let warehouse = Warehouse::new();
    warehouse.write(0..3, "a").await;
    let source = TableSource::new(warehouse.table.clone()).blob_as_descriptor(true);
    let rows = warehouse.read(source).await.unwrap();
    let copy = async |scratch: &Scratch| {
        let fetcher = scratch.fetcher().allow_files(warehouse.dir.path()).build().unwrap();
        let sink =
            scratch.sink().fetcher(fetcher).fetch("image", "image").fetch("frames", "frames");
        scratch.ingest(&rows, sink).await.map_err(|it| it.to_string())
    };
    let scratch = Scratch::new();
    copy(&scratch).await.unwrap();
    let body = Cell::Bytes("a1;".repeat(50_000).into());
    assert_eq!(scratch.column("image").await[1], body);
    assert_eq!(
        scratch.column("frames").await[1],
        Cell::List(vec![Cell::Bytes("first".into()), Cell::Null, body])
    );

    let value = blobflow_table::descriptors(rows[0].column_by_name("image").unwrap(), 1).unwrap();
    let file = value.elements().next().unwrap().uri();
    let whole = fs::read(file).unwrap();
    flip(file.as_ref(), b"a1;a1;");
    let error = copy(&Scratch::new()).await.unwrap_err();
    assert!(error.contains(name_of(file)) && error.contains("CRC"), "{error}");

    // A lost sector takes the record's frame with it.
    let start = value.elements().next().unwrap().offset() as usize;
    for sector in [start - 4, start + 149_500] {
        let mut bytes = whole.clone();
        bytes[sector..sector + 512].fill(0);
        fs::write(file, bytes).unwrap();
        let error = copy(&Scratch::new()).await.unwrap_err();
        assert!(error.contains(name_of(file)), "{error}");
    }
}

#[tokio::test]
async fn an_upsert_that_keeps_bytes_gives_no_damage_a_new_crc() {
    let scratch = Scratch::new();
    let body = scratch.write("bodies/a", "the kept bytes");
    let upsert = ["--primary-key", "id", "--allow-files", "bodies", "--null-on-missing"];
    for (name, note) in [("1.csv", "old"), ("2.csv", "new")] {
        scratch.write(name, format!("id,url,note\n1,{},{note}\n", body.display()));
    }
    scratch.run(&[&["ingest", "1.csv"], &upsert[..]].concat(), 0).await;
    fs::remove_file(body).unwrap();
    let pack = scratch.files(".blob").remove(0);
    flip(&pack, b"kept");
    // It may copy the bytes or point to them. Either way the damage must still show.
    let done = scratch.command(&[&["ingest", "2.csv"], &upsert[..]].concat()).output().unwrap();
    assert!(
        done.status.success() || String::from_utf8_lossy(&done.stderr).contains(name_of(&pack))
    );
    assert!(scratch.run(&["verify"], 1).await.0.contains("CRC"));
}

#[tokio::test]
async fn export_checks_a_blob_that_it_streams() {
    let scratch = Scratch::new();
    let body = scratch.write("bodies/large", [&vec![7; 9 << 20][..], b"the end"].concat());
    scratch.write("urls.csv", format!("id,url\n1,{}\n", body.display()));
    scratch.run(&["ingest", "urls.csv", "--allow-files", "bodies"], 0).await;
    scratch.run(&["export", "whole", "--key", "id"], 0).await;
    assert!(fs::read(scratch.path("whole/1.bin")).unwrap() == fs::read(body).unwrap());
    let file = scratch.files(".blob").remove(0);
    let mut bytes = fs::read(&file).unwrap();
    bytes[5 << 20] = 0;
    fs::write(&file, bytes).unwrap();
    assert!(scratch.run(&["export", "out", "--key", "id"], 1).await.1.contains(name_of(&file)));
    assert!(!scratch.path("out/1.bin").exists());
}

#[tokio::test]
async fn verify_reads_the_takedowns() {
    let table = Fixture::new(false).await;
    let file = table
        .files()
        .into_iter()
        .find(|it| it.contains(".takedowns/") && it.ends_with(".json"))
        .unwrap();
    let mut bytes = fs::read(table.scratch.in_table(&file)).unwrap();
    bytes[20] ^= 1;
    fs::write(table.scratch.in_table(&file), bytes).unwrap();
    assert_refused(&table, &["verify"], name_of(&file)).await;
}

#[tokio::test]
async fn verify_reads_each_list_of_packs() {
    let table = Fixture::new(true).await;
    let file = table.files().into_iter().rfind(|it| it.ends_with(".blobref")).unwrap();
    flip(&table.scratch.in_table(&file), b"bucket");
    assert_refused(&table, &["verify"], &file).await;
    fs::remove_file(table.scratch.in_table(&file)).unwrap();
    assert_refused(&table, &["verify"], &file).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_moves_on_when_its_snapshot_expires() {
    let scratch = Scratch::new();
    let line = |id| {
        format!("{id},{}\n", scratch.write(&format!("bodies/{id}"), format!("body {id}")).display())
    };
    scratch.write("urls.csv", "id,url\n".to_owned() + &(0..24).map(line).collect::<String>());
    scratch.write("ids.txt", (0..24).map(|id| format!("{id}\n")).collect::<String>());
    scratch
        .run(&["ingest", "urls.csv", "--allow-files", "bodies", "--partition-by", "id"], 0)
        .await;
    let is_erased = AtomicBool::new(false);
    let erase = |_, _| {
        if !is_erased.swap(true, Ordering::Relaxed) {
            let mut erase =
                scratch.command(&["erase", "--column", "id", "--values", "ids.txt", "--purge"]);
            assert!(erase.output().unwrap().status.success());
        }
    };
    let found = Inspector::new(scratch.table()).verify(erase).await.unwrap();
    assert_eq!((found.problems, found.rows), (Vec::new(), 24));
    assert!(found.snapshot > Some(1));
}

#[tokio::test]
async fn a_wrong_hint_changes_nothing() {
    let sound = Fixture::new(true).await;
    let latest = ["999", "1", "2", "", "junk", "9223372036854775807"].map(|it| ("LATEST", it));
    let earliest = ["999", "4", "1", "", "-7"].map(|it| ("EARLIEST", it));
    let case = async |(name, hint): (&str, &str)| {
        let table = sound.copy();
        let lines = ["export", "clean", "ingest", "expire"].map(command);
        for line in lines {
            fs::write(table.scratch.in_table(&format!("snapshot/{name}")), hint).unwrap();
            table.run(line).await.unwrap_or_else(|said| panic!("{name} {hint:?}: {line}: {said}"));
        }
        assert_eq!(table.exported().len(), 8);
        table.check_rows(&lines.map(|it| (it, true))).await.unwrap();
        assert!(table.scratch.in_table("snapshot/snapshot-3").exists(), "the consumer needs it");
    };
    futures::future::join_all(latest.into_iter().chain(earliest).map(case)).await;
}

#[tokio::test]
async fn a_hint_is_wrong_or_its_snapshot_is_lost_as_the_manifest_lists_show() {
    let table = Fixture::new(false).await;
    fs::remove_file(table.scratch.in_table("snapshot/snapshot-4")).unwrap();
    assert_refused(&table, &COMMANDS, "snapshot-4").await;

    let scratch = Scratch::new();
    scratch.ingest(&[batch([("id", text([1]))])], scratch.sink()).await.unwrap();
    fs::write(scratch.in_table("snapshot/LATEST"), "2").unwrap();
    assert!(scratch.run(&["verify"], 0).await.0.contains("snapshot 1, intact"));
}

#[tokio::test]
async fn a_lost_schema_is_not_taken_for_an_older_one_or_for_no_table() {
    let table = Fixture::new(false).await;
    for name in ["schema-1", "schema-0"] {
        fs::remove_file(table.scratch.in_table(&format!("schema/{name}"))).unwrap();
        assert_refused(&table, &["export", "ingest"], name).await;
    }
}

#[tokio::test]
async fn a_column_that_is_nested_too_deep_is_refused_before_the_table_changes() {
    let nested = |depth: usize| {
        let wrap = |inner: ArrayRef, _| -> ArrayRef {
            let field = Arc::new(Field::new("item", inner.data_type().clone(), true));
            Arc::new(StructArray::from(vec![(field, inner)]))
        };
        [batch([("id", text([depth])), ("deep", (0..depth).fold(text(["x"]), wrap))])]
    };
    let scratch = Scratch::new();
    let add = async |name: &str, rows: [_; 1]| {
        let job = Job::builder(scratch.path(name)).spill_root(scratch.path("spill")).build();
        job.source("rows", Iter::new(rows)).sink("sink", scratch.sink().add_columns(true));
        scratch.wait(job.start().await.unwrap()).await.map_err(|it| it.to_string())
    };
    let error = add("new", nested(42)).await.unwrap_err();
    assert!(error.contains("`deep`") && error.contains("up to 32"), "{error}");
    assert!(!scratch.in_table("schema").exists());

    add("flat", [batch([("id", text([1]))])]).await.unwrap();
    assert!(add("added", nested(33)).await.unwrap_err().contains("up to 32"));
    add("deepest", nested(32)).await.unwrap();
    assert!(scratch.run(&["verify"], 0).await.0.contains("rows      2"));
}
