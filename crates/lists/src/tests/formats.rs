use arrow_schema::DataType;

use super::*;

#[tokio::test]
async fn the_same_rows_as_people_save_them() {
    let body = "007,http://a/1,\"a, \"\"b\"\"\"\n8,http://a/2,\n";
    let clean = format!("id,url,caption\n{body}");
    let one = r#"{"id": "007", "url": "http://a/1", "caption": "a, \"b\""}"#;
    let two = r#"{" URL": "http://a/2", "id": 8}"#;
    let tsv = "id\turl\tcaption\n007\thttp://a/1\ta, \"b\"\n8\thttp://a/2\t\n";
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("clean.csv", clean.clone().into()),
        ("excel.csv", format!("\u{feff}{clean},,\n \n\n").replace('\n', "\r\n").into()),
        ("mac.csv", clean.replace('\n', "\r").into()),
        ("unended.csv", clean.trim_end().into()),
        ("padded.CSV ", format!("id , URL ,\"caption\"\n{body}").into()),
        ("title.csv", format!("\"Shoes, all\",,\nmade \"today\n \n\n{clean}").into()),
        ("trailing.csv", clean.replace('\n', ",,\n").into()),
        ("joined.csv", clean.replace("\n8", "\n\u{feff}id,url,caption\n8").into()),
        ("semi.csv", "sep=;\nid;url;caption\n007;http://a/1;a, \"b\"\n8;http://a/2;\n".into()),
        ("wide.csv", utf16(&clean)),
        ("parts.csv.GZ", [gzip("id,url,caption\n"), gzip(body)].concat()),
        ("rows.csv.zst", zstd::encode_all(clean.as_bytes(), 1).unwrap()),
        ("rows.csv.bz2", bzip2(&clean)),
        ("rows.tsv", tsv.into()),
        ("excel.txt", utf16(tsv)),
        (
            "quoted.tsv",
            clean.replace("url", "\"url\"").replace(',', "\t").replace("a\t ", "a, ").into(),
        ),
        ("spaced.csv", clean.replace(',', ", ").replace(",  ", ", ").into()),
        ("rows.jsonl", format!("{one}\r\n\r\n{two}").into()),
        ("lines.json", format!("{one}\n{two}\n").into()),
        ("array.json", format!("\u{feff}[{one},{two}]").into()),
        ("array.jsonl", format!("[\n{one},\n{two},\n]\n").into()),
        ("pretty.json", format!("{one}{two}").replace('{', "{\n").into()),
        ("csv.dat", clean.clone().into()),
        ("tsv.dat", tsv.into()),
        ("json.dat", gzip(&format!("{one}\n{two}"))),
    ];
    for (name, content) in forms {
        let folder = Folder::new();
        let mut files = folder.list(name, content);
        assert_eq!(names(&mut files), ["id", "url", "caption"], "{name}");
        let rows = read(files).await.unwrap();
        assert_eq!(rows, ["007|http://a/1|a, \"b\"", "8|http://a/2|~"], "{name}");
    }
}

#[tokio::test]
async fn a_list_of_one_column_keeps_whole_lines() {
    let folder = Folder::new();
    let urls = "http://a/1,2;3\r\n \r\nhttp://a/\"b\"\n";
    for (name, header) in
        [("a.txt", "# Shoes\n"), ("b.txt", "URL\n"), ("c.csv", "url\n"), ("d", "")]
    {
        let mut files = folder.list(name, format!("{header}{urls}"));
        assert_eq!(names(&mut files), ["url"]);
        assert_eq!(read(files).await.unwrap(), ["http://a/1,2;3", "http://a/\"b\""], "{name}");
    }
    assert_eq!(read(folder.list("e.json", r#"["a", "b"]"#)).await.unwrap(), ["a", "b"]);
}

#[tokio::test]
async fn quotes_in_tsv_enclose_a_cell_only_where_a_csv_writer_put_them() {
    let folder = Folder::new();
    let list = |content: &str| folder.list("a.tsv", content).columns(["url", "caption"]);
    for (content, rows) in [
        // pandas and Excel
        ("u\t\"a 5\"\" nail, \"\"new\"\"\"\n", &["u|a 5\" nail, \"new\""][..]),
        ("u\t\"one\n\ntwo\"\nv\t\"a\tb\"\n", &["u|one\n\ntwo", "v|a\tb"]),
        ("\"one\ntwo\"\tu\n", &["one\ntwo|u"]),
        ("u\t\"a, b\"\r\n", &["u|a, b"]),
        ("\"http://a\"\t\"cat\"\n", &["http://a|cat"]),
        // Raw captions
        ("u\t\"open\nv\tclosed\"\n", &["u|\"open", "v|closed\""]),
        ("\"open\tclosed\"\n", &["\"open|closed\""]),
        ("u\t\"a title\"\nv\t\"a, b\"\n", &["u|\"a title\"", "v|\"a, b\""]),
        ("u\t\"a\" or \"b\"\nv\t\"\"c\"\"\nw\t\"d", &["u|\"a\" or \"b\"", "v|\"\"c\"\"", "w|\"d"]),
    ] {
        assert_eq!(read(list(content)).await.unwrap(), rows, "{content:?}");
    }
    assert_eq!(read(list("u\t\"a\nv\tb\"\n").tsv_quotes(true)).await.unwrap(), ["u|a\nv\tb"]);
    assert_eq!(read(list("u\t\"\"\"\"\n").tsv_quotes(false)).await.unwrap(), ["u|\"\"\"\""]);
}

#[tokio::test]
async fn named_columns_find_the_separator_and_skip_a_header_that_repeats_them() {
    let folder = Folder::new();
    for content in ["1;a,b,c\n", "ID;url\n1;a,b,c\n"] {
        let files = folder.list("a.csv", content).columns(["id", "URL"]);
        assert_eq!(read(files).await.unwrap(), ["1|a,b,c"]);
    }
}

#[tokio::test]
async fn a_row_with_a_url_is_neither_a_title_nor_the_header() {
    let folder = Folder::new();
    for (name, content, hint) in [
        ("below.tsv", "a cat\thttp://a/1\nURL\thttp://a/2\n", "line 1 holds a URL"),
        ("first.tsv", "\nURL\thttp://a/1\na cat\thttp://a/2\n", "line 2 holds a URL"),
        ("blank.csv", "cat,\"s3://a/1\"\nurl,\ndog,s3://a/2\n", "line 1 holds a URL"),
        ("one.csv", "http://a/1\nurl\nhttp://a/2\n", "line 1 holds a URL"),
        ("titled.csv", "Pets\ncat,http://a/1\nurl,\n", "no column"),
    ] {
        assert_refused(read(folder.list(name, content)).await, &[name, hint, "`Files::columns`"]);
    }
    let titled = folder.list("a.csv", "Exported from https://shop\nid,url\n1,http://a/1\n");
    assert_eq!(read(titled).await.unwrap(), ["1|http://a/1"]);
}

#[tokio::test]
async fn a_tab_inside_a_line_of_one_column_is_a_bad_record() {
    let folder = Folder::new();
    let lines = "\thttp://a/0\t\nhttp://a/1\ta cat\n";
    for files in [
        folder.list("a.txt", format!("\n{lines}")),
        folder.list("a.csv", format!("url\n{lines}")),
        folder.list("b.txt", format!("#\n{lines}")).columns(["url"]),
    ] {
        assert_refused(
            read(files).await,
            &["line 3", "tab", "`Files::columns`, such as url,caption"],
        );
    }
}

#[tokio::test]
async fn a_file_of_no_bytes_is_cut_short_if_its_format_needs_some() {
    for name in ["b.parquet", "b.csv.gz", "b.jsonl.ZST"] {
        let folder = Folder::new();
        folder.write("a.csv", csv(1));
        folder.write(name, "");
        assert_refused(read(folder.all()).await, &[name, "0 bytes"]);
        let following = folder.all().follow(std::time::Duration::from_millis(1));
        let rows = Reading::open(following, None).await.unwrap().next().await;
        assert_eq!(rows.unwrap(), Some(expected(1)));
    }
}

#[tokio::test]
async fn a_data_frame_as_one_json_object_is_refused_and_a_row_of_maps_is_not() {
    let folder = Folder::new();
    let by_column = r#"{"id":{"0":7,"1":NaN},"url":{"0":"a","1":"b"}}"#;
    let large = |size| format!(r#"{{"id":{{"0":"{}"}}}}"#, "x".repeat(size));
    for (name, content) in [
        ("columns.json", by_column.to_owned()),
        ("columns.jsonl", by_column.to_owned()),
        ("indented.json", by_column.replace('{', "{\n  ").replace(':', ": ")),
        ("named-index.json", r#"{"url":{"cat":"a","dog":"b"}}"#.to_owned()),
        ("index.json", r#"{"0":{"id":7,"url":"a"},"1":{"id":8,"url":"b"}}"#.to_owned()),
        ("large.json", large(RECORD_LIMIT)),
        ("huge.json", large(5 * RECORD_LIMIT)),
    ] {
        let files = folder.list(name, content).bad_records(folder.path("bad"));
        assert_refused(read(files).await, &[name, "orient=\"records\""]);
    }
    for (name, content, rows) in [
        ("array.json", format!("[{by_column}]"), 1),
        ("two.json", format!("{by_column}\n{by_column}"), 2),
        ("map.jsonl", r#"{"url":{"front":"a"}}"#.to_owned(), 1),
        ("mixed.json", r#"{"url":{"front":"a"},"id":1}"#.to_owned(), 1),
    ] {
        assert_eq!(read(folder.list(name, content)).await.unwrap().len(), rows, "{name}");
    }
}

#[tokio::test]
async fn a_list_may_have_4096_columns_and_no_more() {
    let folder = Folder::new();
    let names =
        |count| (1..count).map(|n| format!("c{n}")).chain(["url".into()]).collect::<Vec<_>>();
    let header = |count| names(count).join(",");
    let object = |count| format!("{{\"{}\":1}}", names(count).join("\":1,\""));
    let (wide, one): (_, ArrayRef) = (names(4097), Arc::new(Int32Array::from(vec![1])));
    let columns = wide.iter().map(|name| (name.as_str(), one.clone())).collect();
    for files in [
        folder.list("a.csv", header(4097)),
        folder.list("a.jsonl", object(4097)),
        folder.list("a.parquet", parquet_of(columns, 1)),
        folder.list("b.csv", "1,2").columns(names(4097)),
        folder.list("c.csv", header(4096)).and(folder.write("d.csv", "url,more")),
    ] {
        assert_refused(read(files).await, &["limit of 4096"]);
    }
    assert_eq!(folder.list("c.csv", header(4096)).schema().unwrap().fields().len(), 4096);
}

#[tokio::test]
async fn a_missing_column_names_those_found() {
    let folder = Folder::new();
    let found = r#"["id", "link"]"#;
    assert_refused(read(folder.list("a.csv", "Title\nid;link\n1;u\n")).await, &["a.csv", found]);
    assert_refused(read(folder.list("a.jsonl", r#"{"id":1,"link":2}"#)).await, &[found]);
    assert_refused(read(folder.list("a.parquet", parquet(1, 1)).require("b")).await, &["\"id\""]);
    assert_refused(read(folder.list("b.csv", "1,http://a\n")).await, &["`Files::columns`"]);
    assert_refused(read(folder.list("c.csv", "Url,URL\na,b\n")).await, &["more than one"]);
    let mut optional = Files::new(folder.write("d.csv", "Title\n,id,link\n0,1,u\n"));
    assert_eq!(names(&mut optional), ["column_1", "id", "link"]);
}

#[tokio::test]
async fn an_empty_list_has_a_schema_and_no_rows() {
    let folder = Folder::new();
    for (name, content, columns) in [
        ("a.csv", "id,url\n".into(), &["id", "url"][..]),
        ("b.csv", Vec::new(), &["url"]),
        ("c.csv", "\u{feff} \n".into(), &["url"]),
        ("d.json", "[ ]".into(), &["url"]),
        ("e.parquet", parquet(0, 1), &["id", "url"]),
    ] {
        let mut files = folder.list(name, content);
        assert_eq!(names(&mut files), columns, "{name}");
        assert_eq!(read(files).await, Ok(Vec::new()));
    }
}

#[tokio::test]
async fn json_keeps_spelling_and_shape() {
    let folder = Folder::new();
    let content = r#"
        {"url": ["a", null], "n": 1.50, "map": {"x": 1e3, "y": null}, "deep": {"a": [1, " \" "]}}
        {"url": [], "n": 12345678901234567890123, "map": {}, "deep": true}
        {"url": null, "n": "", "map": null}
        {"url": "\u00e9", "late": null}"#;
    let mut files = folder.list("a.jsonl", content);
    let schema = files.schema().unwrap();
    assert!(matches!(schema.field(0).data_type(), DataType::List(_)));
    assert!(matches!(schema.field(2).data_type(), DataType::Map(..)));
    assert_eq!(schema.field(4).data_type(), &DataType::Utf8);
    let rows = [
        r#"[a, ~]|1.50|{x: 1e3, y: ~}|{"a":[1," \" "]}|~"#,
        "[]|12345678901234567890123|{}|true|~",
        "~||~|~|~",
        "[é]|~|~|~|~",
    ];
    assert_eq!(read(files).await.unwrap(), rows);
}

#[tokio::test]
async fn pythons_numbers_are_read() {
    let content = r#"{"url": "\"NaN", "a": NaN, "b": [-Infinity, Infinity]}"#;
    let folder = Folder::new();
    let rows = read(folder.list("a.jsonl", content)).await.unwrap();
    assert_eq!(rows, ["\"NaN|~|[-Infinity, Infinity]"]);
}

#[tokio::test]
async fn a_json_key_beyond_the_sample_is_not_dropped() {
    let folder = Folder::new();
    let content = "{\"url\":1}\n".repeat(10_000) + r#"{"url":[2],"rare":3}"#;
    assert_refused(
        read(folder.list("a.jsonl", &content)).await,
        &["line 10001", "rare", "`Files::columns`"],
    );
    let rows = read(folder.list("a.jsonl", &content).columns(["rare"])).await.unwrap();
    assert_eq!(rows[10_000], "[2]|3");
}

#[tokio::test]
async fn parquet_keeps_its_types_under_any_name() {
    let folder = Folder::new();
    let mut files = folder.list("part-0", parquet(3000, 3000));
    assert_eq!(files.schema().unwrap().field(0).data_type(), &DataType::Int32);
    assert_eq!(read(files).await.unwrap(), expected(3000));
}

#[tokio::test]
async fn wide_rows_make_short_batches() {
    let folder = Folder::new();
    let url = "u".repeat(100_000);
    let urls = Arc::new(StringArray::from_iter_values([&url; 40]));
    let text = folder.list("a.txt", format!("{url}\n").repeat(40));
    for files in [text, folder.list("a.parquet", parquet_of(vec![("url", urls)], 40))] {
        let rows = Reading::open(files, None).await.unwrap().next().await.unwrap().unwrap();
        assert!(rows.len() <= 11, "{} rows", rows.len());
    }
}

#[tokio::test]
async fn damaged_and_foreign_files_are_refused() {
    let folder = Folder::new();
    let (packed, table) = (gzip(&csv(5000)), parquet(10, 10));
    let zstd = zstd::encode_all(csv(5000).as_bytes(), 1).unwrap();
    for (name, content, hint) in [
        ("cut.csv.gz", &packed[..packed.len() - 20], "cannot read"),
        ("cut.csv.zst", &zstd[..zstd.len() - 20], "cannot read"),
        ("cut.parquet", &table[..table.len() - 1], "cannot read"),
        ("table.csv", &table, "`Files::format` set to parquet"),
        ("book.xlsx", b"PK\x03\x04", "workbook"),
        ("cut.json", b"[{\"url\":1},\n", "closing ]"),
        ("open.json", b"[\n{\"url\":1,\n{\"url\":2}]", "line 2"),
        ("latin.csv", b"url,caf\xe9\n", "UTF-8"),
    ] {
        let files = folder.list(name, content).bad_records(folder.path("bad"));
        assert_refused(read(files).await, &[name, hint]);
    }
}

#[tokio::test]
async fn random_cells_survive_quoting_across_reads() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut cell = || -> String {
        let pieces = ["a", "é", "\"", ",", ";", " ", "\r\n", "\n", "\\", "]", "}", "NaN"];
        (0..random.usize(0..30)).map(|_| random.choice(pieces).unwrap()).chain(["z"]).collect()
    };
    let rows: Vec<_> = (0..4000).map(|_| (cell(), cell())).collect();
    let quoted = |cell: &str| format!("\"{}\"", cell.replace('"', "\"\""));
    let table = lines(rows.len(), |n| format!("{},{}\r\n", quoted(&rows[n].0), quoted(&rows[n].1)));
    let objects: Vec<_> =
        rows.iter().map(|(a, url)| serde_json::json!({"a": a, "url": url})).collect();
    let wanted: Vec<_> = rows.iter().map(|(a, url)| format!("{a}|{url}")).collect();
    let folder = Folder::new();
    assert!(read(folder.list("a.csv", format!("a,url\n{table}"))).await.unwrap() == wanted);
    let array = serde_json::to_string_pretty(&objects).unwrap();
    assert!(read(folder.list("a.json", array)).await.unwrap() == wanted);
}

#[tokio::test]
async fn random_damage_gives_rows_or_an_error_that_names_the_file() {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(8));
    let json = r#"[{"url": ["é", 1], "m": {"k": NaN}}, {"url": "\u00e9\""}]"#;
    for (name, sample) in
        [("a.csv", "é\nid,url\n\"1\",\"é\"\"\"\n"), ("a.json", json), ("a.dat", &json[1..])]
    {
        for _ in 0..300 {
            let mut content = sample.as_bytes().to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..content.len());
                content[at] = *random.choice(b"\"\\,\t\r\n []{}\0\xff").unwrap();
            }
            if let Err(message) = read(folder.list(name, content)).await {
                assert!(message.contains(name), "{message}");
            }
        }
    }
}

#[tokio::test]
async fn a_parquet_list_with_any_byte_changed_gives_rows_or_an_error_that_names_it() {
    let (folder, sound) = (Folder::new(), parquet(4, 4));
    for (at, mask) in (0..sound.len()).flat_map(|at| [(at, 0x02), (at, 0x10)]) {
        let mut content = sound.clone();
        content[at] ^= mask;
        if let Err(message) = read(folder.list("a.parquet", content)).await {
            assert!(message.contains("a.parquet"), "byte {at}: {message}");
        }
    }
}
