use std::time::Duration;

use super::*;

fn append(folder: &Folder, name: &str, content: impl AsRef<[u8]>) {
    let mut file = fs::File::options().append(true).open(folder.path(name)).unwrap();
    file.write_all(content.as_ref()).unwrap();
}

#[tokio::test]
async fn appended_records_are_new_rows_in_every_text_format() {
    let object = |n| format!(r#"{{"id":{n},"url":"u{n}"}}"#);
    let forms: [(&str, Vec<u8>, Vec<u8>); 8] = [
        ("a.csv", csv(1).into(), "1,u1\n".into()),
        ("excel.csv", "\u{feff}Title\r\nid,url\r\n0,u0\r\n\r\n".into(), "1,u1".into()),
        ("unended.csv", csv(1).trim_end().into(), "\n1,u1".into()),
        ("header.csv", csv(1).into(), "id,url\n1,u1\n".into()),
        ("a.csv.gz", gzip(&csv(1)), gzip("1,u1\n")),
        ("wide.csv", utf16(&csv(1)), utf16("1,u1\n")[2..].into()),
        ("a.jsonl", (object(0) + "\n").into(), object(1).into()),
        ("a.json", format!("[{}]", object(0)).into(), format!("[{}]", object(1)).into()),
    ];
    for (name, first, more) in forms {
        let folder = Folder::new();
        let after_last_row = position_after_one_batch(folder.list(name, first)).await;
        let finished = last_position(folder.all(), None).await;
        append(&folder, name, more);
        for position in [after_last_row, finished] {
            assert_eq!(resume(folder.all(), &position).await.unwrap(), ["1|u1"], "{name}");
            let again = last_position(folder.all(), Some(&position)).await;
            assert_eq!(resume(folder.all(), &again).await, Ok(Vec::new()), "{name}");
        }
    }
}

#[tokio::test]
async fn a_partly_read_or_empty_list_may_grow_and_lines_keep_their_numbers() {
    let folder = Folder::new();
    let empty = last_position(folder.list("a.csv", csv(0)), None).await;
    let partly = position_after_one_batch(folder.list("a.csv", csv(1500))).await;
    let finished = last_position(folder.all(), None).await;
    folder.write("a.csv", csv(1600));
    for (position, read_before) in [(&empty, 0), (&partly, BATCH_ROWS), (&finished, 1500)] {
        assert_eq!(resume(folder.all(), position).await.unwrap(), expected(1600)[read_before..]);
    }
    append(&folder, "a.csv", "a,b,c\n");
    assert_refused(resume(folder.all(), &finished).await, &["line 1602:"]);
}

#[tokio::test]
async fn growth_that_is_no_plain_append_is_refused() {
    let folder = Folder::new();
    let position = last_position(folder.list("a.csv", "id,url\n0,u0"), None).await;
    for content in ["id,url\n0,u0-longer\n", "id,url\n9,u0\n1,u1\n", "id,url\n1,u1\n0,u0\n"] {
        assert_refused(resume(folder.list("a.csv", content), &position).await, &["has changed"]);
    }
    let position = last_position(folder.list("a.csv", csv(4)).shard(0, 2), None).await;
    let grown = folder.list("a.csv", csv(8)).shard(0, 2);
    assert_refused(resume(grown, &position).await, &["shards", "new file"]);
}

#[tokio::test]
async fn following_takes_lines_appended_to_a_finished_list_and_to_an_open_one() {
    let folder = Folder::new();
    let files = folder.list("a.csv", csv(1500)).follow(Duration::from_millis(20));
    let (mut reading, mut rows) = (Reading::open(files, None).await.unwrap(), Vec::new());
    for (wanted, next) in [(BATCH_ROWS, 1500), (1501, 1501), (1502, 1502)] {
        while rows.len() < wanted {
            rows.extend(reading.next().await.unwrap().unwrap());
        }
        if next == 1501 {
            // Lets the reader come to the end of the file.
            assert!(tokio::time::timeout(Duration::from_millis(60), reading.next()).await.is_err());
        }
        append(&folder, "a.csv", format!("{next},u{next}\n"));
    }
    assert_eq!(rows, expected(1502));
    let total = reading.context.counter("bytes_total").get();
    assert_eq!(total, csv(1502).len() as u64);
}
