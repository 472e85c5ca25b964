//! `--format files`

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;
use crate::s3::store::Folder;
use crate::support::{eventually, files_in, finish};

const PICS: &str = "pics --format files";

fn pics() -> Scratch {
    let scratch = Scratch::new();
    for (name, content) in [
        ("a.jpg", "A"),
        ("a.txt", "\u{feff}a cat \r\n \r\n"),
        ("a.json", r#"{"id": 1581282014565, "score": 0.5}"#),
        ("deep/b c%20#?.png", "B"),
        ("deep/b c%20#?.png.txt", "a dog"),
        ("deep/_DSC1.jpg", "C"),
        (".hidden.jpg", "no"),
        ("Thumbs.db", "no"),
    ] {
        scratch.write(&format!("pics/{name}"), content);
    }
    scratch
}

const COLUMNS: &str = "path blob txt id score";
const ROWS: [&str; 3] =
    ["a.jpg|A|a cat|1581282014565|0.5", "deep/_DSC1.jpg|C|-|-|-", "deep/b c%20#?.png|B|a dog|-|-"];

/// The files 0 to `count`, each with a caption, and their rows.
fn many(scratch: &Scratch, count: usize) -> Vec<String> {
    let row = |n| {
        scratch.write(&format!("pics/{}/{n:04}.jpg", n % 7), format!("{n:04}"));
        scratch.write(&format!("pics/{}/{n:04}.txt", n % 7), format!("t{n}"));
        format!("{n:04}|t{n}")
    };
    (0..count).map(row).collect()
}

#[tokio::test]
async fn each_file_is_a_row_with_its_caption_and_json_as_columns() {
    let scratch = pics();
    ingest(&scratch, PICS).await;
    assert_eq!(table(&scratch, COLUMNS).await, ROWS);
    summary(&scratch, &format!("download {PICS} --output out")).await;
    assert_eq!(folder(&scratch, "out", COLUMNS).await, ROWS);
    drop_table(&scratch);
    ingest(&scratch, "pics/**/*.jpg --format files").await;
    assert_eq!(table(&scratch, COLUMNS).await, ROWS[..2]);
}

#[tokio::test]
async fn a_rerun_adds_only_new_files_also_after_a_move() {
    for job in [INGEST, "download --output out"] {
        let scratch = pics();
        fs::remove_file(scratch.path("pics/a.json")).unwrap();
        let added = async |input| {
            summary(&scratch, &format!("{job} {input} --format files")).await["rows"].clone()
        };
        assert_eq!([added("pics/deep").await, added("pics").await, added("pics").await], [2, 1, 0]);
        scratch.write("pics/0.jpg", "new");
        fs::rename(scratch.path("pics"), scratch.path("moved")).unwrap();
        assert_eq!([added("moved").await, added("moved").await], [1, 0], "{job}");
        scratch.write("moved/deep/0.jpg", "new");
        assert_eq!(added("moved").await, 1);
        fs::rename(scratch.path("moved"), scratch.path("again")).unwrap();
        assert_eq!(added("again/deep").await, 0, "{job}");
        for file in files_in(scratch.path("again")) {
            fs::set_permissions(file, fs::Permissions::from_mode(0o600)).unwrap();
        }
        assert_eq!(added("again/deep").await, 0, "{job}");
    }
}

#[tokio::test]
async fn with_the_path_as_key_a_changed_file_replaces_its_row() {
    let scratch = pics();
    ingest(&scratch, &format!("{PICS} --primary-key path")).await;
    scratch.write("pics/a.jpg", "changed");
    assert_eq!(ingest(&scratch, PICS).await, 1);
    let said = run(
        &scratch,
        "scan --warehouse warehouse --table t --select path,blob --output-format jsonl",
        0,
    )
    .await;
    assert_eq!(said.matches("a.jpg").count(), 1, "{said}");
}

#[tokio::test]
async fn each_file_arrives_once_through_limits_and_kills() {
    let scratch = Scratch::new();
    let rows = many(&scratch, 3000);
    assert_eq!(ingest(&scratch, &format!("{PICS} --limit 10")).await, 10);
    through_kills(&scratch, &format!("{INGEST} {PICS}"), &scratch.in_table("snapshot")).await;
    assert_eq!(table(&scratch, "blob txt").await, rows);
    through_kills(
        &scratch,
        &format!("download {PICS} --output out --shard-samples 100"),
        &scratch.path("out"),
    )
    .await;
    assert_eq!(folder(&scratch, "out", "blob txt").await, rows);
}

#[tokio::test]
async fn shards_share_the_files_though_one_comes_between_their_runs() {
    let scratch = Scratch::new();
    many(&scratch, 40);
    assert!((1..40).contains(&ingest(&scratch, &format!("{PICS} --shard 0/2")).await));
    let rows = many(&scratch, 60);
    for shard in [1, 0] {
        ingest(&scratch, &format!("{PICS} --shard {shard}/2")).await;
    }
    assert_eq!(table(&scratch, "blob txt").await, rows);
}

#[tokio::test]
async fn a_followed_folder_gives_its_new_files() {
    let scratch = pics();
    let follow = format!("{INGEST} {PICS} --follow --checkpoint-interval 20ms");
    let mut child = crate::scan::bare(&scratch, &follow).spawn().unwrap();
    for (name, rows) in [("pics/y.jpg", 4), ("pics/z.jpg", 5)] {
        scratch.write(name, "new");
        let commits = || files_in(scratch.in_table("snapshot")).len();
        while let seen = commits()
            && (seen == 0 || scratch.rows().await.len() < rows)
        {
            eventually(|| commits() != seen).await;
        }
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((ingest(&scratch, PICS).await, scratch.rows().await.len()), (0, 5));
}

#[tokio::test]
async fn a_link_out_of_the_folder_is_refused_until_it_is_allowed() {
    for link in ["pics/out.jpg", "pics/out"] {
        let scratch = pics();
        let secret = scratch.write("private/key.jpg", "secret");
        let target = if link.ends_with("jpg") { &secret } else { secret.parent().unwrap() };
        symlink(target, scratch.path(link)).unwrap();
        assert_says(&scratch, PICS, 1, &[link, "--allow-files"]).await;
        assert!(scratch.rows().await.is_empty());
        assert_eq!(ingest(&scratch, &format!("{PICS} --allow-files private")).await, 4);
    }
    let scratch = pics();
    symlink(scratch.write("private/key", "secret"), scratch.path("pics/deep/_DSC1.txt")).unwrap();
    assert_says(&scratch, PICS, 1, &["_DSC1.txt", "--allow-files"]).await;
}

#[tokio::test]
async fn a_caption_that_cannot_be_read_makes_a_bad_record() {
    let scratch = pics();
    scratch.write("pics/deep/_DSC1.json", "{\"id\": ");
    assert_says(&scratch, PICS, 1, &["_DSC1.json", "--bad-records"]).await;
    ingest(&scratch, &format!("{PICS} --bad-records bad")).await;
    assert_eq!(table(&scratch, COLUMNS).await, [ROWS[0], ROWS[2]]);
}

#[tokio::test]
async fn a_bad_first_caption_costs_only_its_row() {
    let scratch = Scratch::new();
    let rows = many(&scratch, 3);
    scratch.write("pics/0/0000.txt", b"caf\xe9");
    ingest(&scratch, &format!("{PICS} --bad-records bad")).await;
    assert_eq!(table(&scratch, "blob txt").await, rows[1..]);
}

#[tokio::test]
async fn files_of_the_same_name_in_several_inputs_keep_their_folders() {
    let scratch = Scratch::new();
    for name in ["cats", "dogs"] {
        scratch.write(&format!("pics/{name}/1.jpg"), name);
    }
    for inputs in ["pics/cats pics/dogs", "pics/cats/1.jpg pics/dogs/1.jpg"] {
        ingest(&scratch, &format!("{inputs} --format files")).await;
        assert_eq!(table(&scratch, "path blob").await, ["cats/1.jpg|cats", "dogs/1.jpg|dogs"]);
        drop_table(&scratch);
    }
}

#[tokio::test]
async fn a_file_that_is_away_for_a_while_is_not_lost() {
    let scratch = Scratch::new();
    let rows = many(&scratch, 7);
    ingest(&scratch, &format!("{PICS} --limit 1")).await;
    fs::rename(scratch.path("pics/5"), scratch.path("away")).unwrap();
    assert_says(&scratch, &format!("{PICS} {NULLS}"), 1, &["0005.jpg", "restore it"]).await;
    fs::rename(scratch.path("away"), scratch.path("pics/5")).unwrap();
    ingest(&scratch, PICS).await;
    assert_eq!(table(&scratch, "blob txt").await, rows);
}

#[tokio::test]
async fn a_later_download_keeps_the_folders_types() {
    let (scratch, download) = (Scratch::new(), format!("download {PICS} --output out"));
    let add = |name, json| {
        scratch.write(&format!("pics/{name}.jpg"), name);
        scratch.write(&format!("pics/{name}.json"), json);
    };
    add("a", r#"{"score": 1}"#);
    summary(&scratch, &download).await;
    add("b", r#"{"score": 0.9}"#);
    add("c", r#"{"score": 2}"#);
    assert!(run(&scratch, &download, 1).await.contains("b.jpg"));
    summary(&scratch, &format!("{download} --bad-records bad")).await;
    assert_eq!(folder(&scratch, "out", "blob score").await, ["a|1", "c|2"]);
    let later = crate::download::files_of(&scratch.path("out/shard-000001.tar"));
    assert!(
        later.values().any(|it| String::from_utf8_lossy(it).contains("\"score\":2")),
        "{later:?}"
    );
}

#[tokio::test]
async fn media_with_no_format_and_paths_with_no_permission_get_their_remedies() {
    let scratch = Scratch::new();
    let path = |n| {
        scratch
            .write(&format!("pics/{n}.jpg"), b"\xff\xd8\xff\xe0\0\x10JFIF\0")
            .display()
            .to_string()
            + "\n"
    };
    scratch.write("paths.txt", (0..20).map(path).collect::<String>());
    for input in ["pics", "pics/*.jpg", "pics/1.jpg"] {
        assert_says(&scratch, input, 1, &["--format", "files"]).await;
    }
    for flags in ["paths.txt".to_owned(), format!("paths.txt {NULLS}")] {
        assert_says(&scratch, &flags, 1, &["--allow-files"]).await;
    }
    assert_eq!(ingest(&scratch, "paths.txt --allow-files pics").await, 20);
}

#[tokio::test]
#[ignore = "needs an S3 server"]
async fn files_and_tars_come_from_a_bucket_once() {
    let (scratch, bucket) = (pics(), Folder::new());
    for file in files_in(scratch.path("pics")) {
        bucket.put(file.strip_prefix(scratch.path("")).unwrap().to_str().unwrap(), &file);
    }
    let large = "L".repeat(2 << 20);
    bucket.put("tars/0.tar", &scratch.write("0.tar", tar([("y.jpg", &*large), ("z.jpg", "Z")])));
    let [pics, tars] = ["pics", "tars"].map(|it| bucket.url(it));
    for shard in ["--shard=0/2", "--shard=1/2", "--shard=0/2"] {
        for (input, format) in [(&pics, "--format=files"), (&tars, "--format=webdataset")] {
            let mut command = bucket.command(&scratch, &["ingest", input, format, shard]);
            finish(command.spawn().unwrap(), 0).await;
        }
    }
    bucket.download(&scratch);
    let rows = table(&scratch, COLUMNS).await;
    assert_eq!(rows[..3], ROWS);
    assert!(rows[3..] == [format!("y.jpg|{large}|-|-|-"), "z.jpg|Z|-|-|-".into()]);
}
