//! The image flags, from a list to a table. `blobflow-image` tests the pixels.

use serde_json::Value;

use crate::download::{self, files_of, listed_in};
use crate::support::{Cell, Scratch, python};

/// A BMP of stripes. The width must be a multiple of four.
pub fn bmp(width: u32, height: u32) -> Vec<u8> {
    let header = [0, 0, 54, 40, width, height, 24 << 16 | 1, 0, 0, 0, 0, 0, 0];
    let pixels = (0..width * height).flat_map(|at| [(at % 2 * 255) as u8; 3]);
    b"BM"
        .iter()
        .copied()
        .chain(header.into_iter().flat_map(u32::to_le_bytes))
        .chain(pixels)
        .collect()
}

/// Runs a command that may read the scratch folder's files.
async fn run(scratch: &Scratch, arguments: &str, code: i32) -> String {
    let arguments: Vec<_> = arguments.split(' ').chain(["--allow-files", "."]).collect();
    scratch.run(&arguments, code).await.1
}

async fn reasons(scratch: &Scratch) -> Vec<String> {
    let code = |cell: Cell| match cell {
        Cell::Null => String::new(),
        error => error.text().split(':').next().unwrap().to_owned(),
    };
    scratch.column("blob_error").await.into_iter().map(code).collect()
}

#[tokio::test]
async fn a_retry_follows_the_recipe_and_another_recipe_is_refused() {
    let (scratch, good) = (Scratch::new(), bmp(60, 40));
    let bodies = [&good, &b"<html>"[..], &good[..500], &bmp(8, 8), &bmp(100, 10), &bmp(80, 80)];
    let mut list = "id,url\n".to_owned();
    for (id, body) in bodies.into_iter().enumerate() {
        list += &format!("{id},{}\n", scratch.write(&format!("{id}.jpg"), body).display());
    }
    scratch.write("urls.csv", list);
    let ingest = "ingest urls.csv --null-on-fetch-failure --min-side 10 --max-aspect-ratio 3 \
                  --max-pixels 5000 --details size,phash --resize";
    run(&scratch, &format!("{ingest} 20"), 0).await;
    let filters = ["too_small", "aspect_ratio", "too_many_pixels"];
    assert_eq!(reasons(&scratch).await, [["", "not_image", "bad_image"], filters].concat());

    for id in [1, 2, 3] {
        scratch.write(&format!("{id}.jpg"), &good);
    }
    run(&scratch, "retry", 0).await;
    assert_eq!(reasons(&scratch).await, [[""; 3], filters].concat());
    let rows = scratch.rows_by_id().await;
    let facts = ["width", "height", "original_width", "original_height", "format"];
    let facts = facts.map(|name| rows[1][&format!("blob_{name}")].text());
    assert_eq!(facts, ["30", "20", "60", "40", "jpeg"]);
    for name in ["blob", "blob_size", "blob_phash"] {
        assert!(rows[0][name] == rows[1][name] && rows[0][name] != Cell::Null, "{name}");
    }

    let refusal = run(&scratch, &format!("{ingest} 21 --job other"), 1).await;
    assert!(refusal.contains(r#""resize":[20,"shortest"]"#), "{refusal}");
}

#[tokio::test]
async fn boxes_as_lists_or_text_are_blurred_and_a_malformed_one_fails_its_row() {
    let cells = ["[[0.1,0.1,0.6,0.6]]", "[]", "null", "[[0.1,0.1,0.6]]", "[[4,4,20,20]]"];
    for quote in ["", "\""] {
        let scratch = Scratch::new();
        let image = scratch.write("a.bmp", bmp(40, 40));
        let line = |(id, boxes): (usize, &&str)| {
            format!("{{\"id\":{id},\"url\":{image:?},\"faces\":{quote}{boxes}{quote}}}\n")
        };
        scratch.write("urls.jsonl", cells.iter().enumerate().map(line).collect::<String>());
        run(&scratch, "ingest urls.jsonl --null-on-fetch-failure --blur-boxes faces", 0).await;
        assert_eq!(reasons(&scratch).await, ["", "", "", "transform", "transform"]);
        let formats = ["jpeg".into(), "bmp".into(), "bmp".into(), Cell::Null, Cell::Null];
        assert_eq!(scratch.column("blob_format").await, formats);
        assert_eq!(scratch.column("blob").await[1], Cell::Bytes(bmp(40, 40)));
    }
}

#[tokio::test]
async fn each_image_of_an_array_has_its_own_boxes_and_size() {
    let scratch = Scratch::new();
    let urls = [("a", bmp(40, 20)), ("b", bmp(4, 4)), ("c", bmp(12, 16))];
    let urls = urls.map(|(name, bytes)| scratch.write(name, bytes));
    let row = format!(r#"{{"id":0,"url":{urls:?},"faces":[[],[],[[0.0,0.0,0.5,0.5]]]}}"#);
    scratch.write("urls.jsonl", row);
    run(&scratch, "ingest urls.jsonl --min-side 8 --blur-boxes faces --encode same", 0).await;
    let row = scratch.rows().await.remove(0);
    assert_eq!(row["blob_width"], Cell::List(vec!["40".into(), Cell::Null, "12".into()]));
    assert_eq!(row["blob_format"], Cell::List(vec!["bmp".into(), Cell::Null, "png".into()]));
    assert!(row["blob_error"].text().starts_with("[1] too_small"));
}

#[tokio::test]
async fn each_image_of_a_map_is_resized_under_its_key() {
    let scratch = Scratch::new();
    let (wide, page) = (scratch.write("a", bmp(40, 20)), scratch.write("b", "<html>"));
    scratch.write("urls.jsonl", format!(r#"{{"id":0,"url":{{"a":{wide:?},"b":{page:?}}}}}"#));
    run(&scratch, "ingest urls.jsonl --null-on-fetch-failure --resize 10", 0).await;
    let row = scratch.rows().await.remove(0);
    let widths = vec![("a".into(), "20".into()), ("b".into(), Cell::Null)];
    assert_eq!(row["blob_width"], Cell::Map(widths));
    assert!(row["blob_error"].text().contains("not_image"), "{row:?}");
}

#[tokio::test]
async fn a_key_gets_the_size_of_its_last_image() {
    let scratch = Scratch::new();
    let urls = [("a", bmp(40, 20)), ("b", bmp(60, 20))];
    let lines = urls.map(|(name, bytes)| format!("7,{}\n", scratch.write(name, bytes).display()));
    scratch.write("urls.csv", format!("id,url\n{}", lines.concat()));
    run(&scratch, "ingest urls.csv --primary-key id --resize 10", 0).await;
    assert_eq!(scratch.column("blob_width").await, ["30".into()]);
    assert!(matches!(&scratch.column("blob").await[0], Cell::Bytes(it) if it[..2] == [0xff, 0xd8]));
}

#[tokio::test]
async fn flags_that_cannot_work_are_refused_by_name() {
    let scratch = Scratch::new();
    scratch.write("urls.csv", "id,url,other\n");
    for (flags, words) in [
        ("--resize 0", "invalid --resize: it must be from 1"),
        ("--quality 101", "invalid --quality"),
        ("--max-aspect-ratio 0.5", "invalid --max-aspect-ratio"),
        ("--resize-mode pad", "--resize <N>"),
        ("--images=photo", "the BLOB columns are blob"),
        ("--fetch url:a --fetch other:b --resize 9", "--images=COLUMN"),
    ] {
        let log = run(&scratch, &format!("ingest urls.csv {flags}"), 2).await;
        assert!(log.contains(words), "{flags}: {log}");
    }
}

/// A list of a wide image, a page, a small image and a square one.
fn write_mixed_list(scratch: &Scratch) {
    let bodies = [bmp(60, 40), b"<html>".to_vec(), bmp(8, 8), bmp(32, 32)];
    let line = |(id, body)| format!("{id},{}\n", scratch.write(&format!("{id}"), body).display());
    let lines: String = bodies.into_iter().enumerate().map(line).collect();
    scratch.write("urls.csv", format!("id,url\n{lines}"));
}

/// The names in a folder's first tar, and the record of the sample `0`.
fn first_tar(scratch: &Scratch, folder: &str) -> (Vec<String>, Value) {
    let files = files_of(&scratch.path(folder).join("shard-000000.tar"));
    (files.keys().cloned().collect(), serde_json::from_slice(&files["0.json"]).unwrap())
}

#[tokio::test]
async fn a_download_gives_every_image_the_same_field_name() {
    let scratch = Scratch::new();
    write_mixed_list(&scratch);
    for (out, flags, ending, format) in
        [("kept", "--images", "jpg", "bmp"), ("small", "--resize 20 --encode png", "png", "png")]
    {
        let common = "urls.csv --allow-files . --key id --min-side 10";
        let done = download::summary(&scratch, &format!("{common} --output {out} {flags}")).await;
        assert_eq!(done["nulls"], serde_json::json!({ "not_image": 1, "too_small": 1 }));
        let (mut names, record) = first_tar(&scratch, out);
        names.retain(|name| !name.ends_with(".json"));
        assert_eq!(names, [format!("0.{ending}"), format!("3.{ending}")]);
        assert_eq!(record["blob_format"], format);
    }
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn the_standard_loaders_read_each_format_of_a_download_and_an_export() {
    let scratch = Scratch::new();
    write_mixed_list(&scratch);
    let line = |id| format!("r{id},alt {id},{}\n", scratch.path(&format!("{id}")).display());
    scratch.write("urls.csv", format!("id,alt,url\n{}", String::from_iter((0..4).map(line))));
    run(&scratch, "ingest urls.csv", 0).await;
    let wanted = serde_json::json!([["r0", [30, "alt 0"]], ["r3", [20, "alt 3"]]]);
    let samples = "--resize 20 --min-side 10 --caption alt";
    for format in ["webdataset", "parquet", "files"] {
        let output = format!("--output d-{format} --output-format {format}");
        download::run(&scratch, &format!("urls.csv --allow-files . {output} {samples}"), 0).await;
        let export = format!("export e-{format} --format {format} {samples}");
        scratch.run(&Vec::from_iter(export.split(' ')), 0).await;
        for folder in [format!("d-{format}"), format!("e-{format}")] {
            let found = python("load_samples.py", [format.into(), scratch.path(&folder)]);
            let found: serde_json::Map<_, _> = serde_json::from_str(&found).unwrap();
            assert!(
                found.len() > 1 && found.values().all(|it| *it == wanted),
                "{folder}: {found:?}"
            );
        }
    }
}

#[tokio::test]
async fn one_table_of_originals_gives_shards_of_any_size() {
    let scratch = Scratch::new();
    write_mixed_list(&scratch);
    run(&scratch, "ingest urls.csv --details size", 0).await;
    let export = async |out: &str, size: &str, code| {
        let common = ["--format", "webdataset", "--key", "id", "--where", "id <> 3"];
        let own = ["export", out, "--resize", size, "--min-side", "10"];
        scratch.run(&[&own[..], &common].concat(), code).await.1
    };
    for (size, width) in [("20", 30), ("10", 15)] {
        export(size, size, 0).await;
        let (names, record) = first_tar(&scratch, size);
        assert_eq!(names, ["0.jpg", "0.json"]);
        let stored = files_of(&scratch.path(size).join("shard-000000.tar"))["0.jpg"].len();
        assert_eq!((&record["blob_width"], &record["blob_size"]), (&width.into(), &stored.into()));
        let skipped = listed_in(&scratch.path(size).join("__skipped__"));
        let mut codes: Vec<_> = skipped.iter().map(|row| &row["blob_error"].text()[..9]).collect();
        codes.sort_unstable();
        assert_eq!(codes, ["not_image", "too_small"]);
    }
    assert!(export("20", "21", 1).await.contains("export into a new folder"));
}

#[tokio::test]
async fn image_columns_are_added_to_an_older_table_unless_the_bytes_would_change() {
    let scratch = Scratch::new();
    let image = scratch.write("image.bmp", bmp(60, 40));
    for id in 0..3 {
        scratch.write(&format!("{id}.csv"), format!("id,url\n{id},{}\n", image.display()));
    }
    run(&scratch, "ingest 0.csv", 0).await;
    assert!(run(&scratch, "ingest 1.csv --images", 1).await.contains("with --add-columns"));
    let resized = run(&scratch, "ingest 1.csv --resize 20 --add-columns", 1).await;
    assert!(resized.contains("use a new table"), "{resized}");
    run(&scratch, "ingest 1.csv --images --add-columns", 0).await;
    run(&scratch, "ingest 2.csv --details phash --min-side 9 --add-columns", 1).await;
    run(&scratch, "ingest 2.csv --details phash --add-columns", 0).await;
    assert_eq!(scratch.column("blob_width").await, [Cell::Null, "60".into(), "60".into()]);
    let has_hash = scratch.column("blob_phash").await.into_iter().map(|it| it != Cell::Null);
    assert_eq!(has_hash.collect::<Vec<_>>(), [false, false, true]);
}
