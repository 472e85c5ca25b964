//! Lists in the shapes in which datasets are published.

use std::sync::Arc;

use blobflow::arrow::array::StructArray;
use serde_json::json;

use super::*;
use crate::defaults::site::Site;
use crate::support::{batch, text};

#[tokio::test]
async fn a_list_on_the_web_gets_its_token_and_is_taken_once() {
    let (scratch, images) = (Scratch::new(), Site::start());
    let list = format!("url\n{}\n", images.url("a"));
    let host = Site::with_rule(move |head| {
        Some((if head.contains("HUSH") { 200 } else { 401 }, String::new(), list.clone().into()))
    });
    let input = host.url("list.csv");
    assert_says(&scratch, &input, 1, &["401", "--header"]).await;
    for added in [1, 0] {
        let with_token = format!("{input} --header {}=Authorization:HUSH", host.address);
        assert_eq!(ingest(&scratch, &with_token).await, added);
    }
    assert_eq!((table(&scratch, "blob").await, images.saw("HUSH")), (vec!["body of a".into()], 0));
}

#[tokio::test]
async fn parquet_on_the_web_is_read_by_ranges_where_the_server_gives_them() {
    let (scratch, images, mut random) =
        (Scratch::new(), Site::start(), fastrand::Rng::with_seed(1));
    let wide = |_| (0..100_000).map(|_| random.alphanumeric()).collect::<String>();
    let urls = text((0..20).map(|n| images.url(&n.to_string())));
    let list = Arc::new(parquet(&batch([("url", urls), ("wide", text((0..20).map(wide)))])));
    for gives_ranges in [true, false] {
        let list = list.clone();
        let host = Site::with_rule(move |head| {
            range_of(&list, head)
                .filter(|_| gives_ranges)
                .or_else(|| Some((200, String::new(), list.to_vec())))
        });
        assert_eq!(ingest(&scratch, &format!("{} --select url", host.url("a.parquet"))).await, 20);
        assert_eq!((host.saw("bytes="), host.saw("") > 1), (host.saw(""), gives_ranges));
        drop_table(&scratch);
    }
}

#[tokio::test]
async fn an_object_of_equally_long_arrays_gives_a_row_for_each_place() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let list = json!({"captions": ["x", "y"], "image_urls": [site.url("a"), site.url("b")]});
    scratch.write("sbu.json", list.to_string());
    for shard in 0..2 {
        assert_eq!(
            ingest(&scratch, &format!("sbu.json --fetch image_urls:blob --shard {shard}/2")).await,
            1
        );
    }
    assert_eq!(table(&scratch, "captions blob").await, ["x|body of a", "y|body of b"]);
}

#[tokio::test]
async fn rows_are_found_under_a_key_of_a_document_past_the_limit_of_a_record() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let list = json!({
        "annotations": vec![json!({"caption": "c".repeat(1000)}); 9000],
        "categories": [{"id": 5, "name": "cat"}],
        "images": [{"id": 1, "coco_url": site.url("a")}, {"id": 2, "coco_url": site.url("b")}],
        "info": {"url": "https://example.com"},
    });
    scratch.write("coco.json", list.to_string());
    let job = "coco.json --fetch coco_url:blob";
    assert_eq!(
        [ingest(&scratch, &format!("{job} --limit 1")).await, ingest(&scratch, job).await],
        [1, 1]
    );
    assert_eq!(table(&scratch, "id blob").await, ["1|body of a", "2|body of b"]);
}

#[tokio::test]
async fn a_path_reaches_into_objects_structs_and_lists() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let (a, b) = (site.url("a"), site.url("b"));
    scratch.write("one.jsonl", json!({"image": {"url": a, "size": [1, 2]}}).to_string());
    scratch.write("many.jsonl", json!({"image": [{"url": a}, {"url": b}]}).to_string());
    let image = StructArray::try_from(vec![("url", text([&a])), ("size", text([1]))]).unwrap();
    scratch.write("one.parquet", parquet(&batch([("image", Arc::new(image))])));
    for (list, bodies) in [
        ("one.jsonl", "body of a"),
        ("one.parquet", "body of a"),
        ("many.jsonl", "body of a+body of b"),
    ] {
        ingest(&scratch, &format!("{list} --fetch image.url")).await;
        assert_eq!(table(&scratch, "blob").await, [bodies], "{list}");
        drop_table(&scratch);
    }
}

#[tokio::test]
async fn a_template_builds_the_url_and_no_cell_changes_its_host_or_folder() {
    let (scratch, site) = (Scratch::new(), Site::start());
    scratch.write("photos.tsv", "id\tend\n7\tjpg\n../@x.example/?#\tpng\n");
    ingest(&scratch, &format!("photos.tsv --fetch {}", site.url("p/{id}.{end}"))).await;
    assert_eq!(table(&scratch, "blob").await, ["body of %3F%23.png", "body of 7.jpg"]);
    assert_eq!([site.saw("GET /p/"), site.saw("/../")], [2, 0]);

    drop_table(&scratch);
    assert_says(&scratch, "photos.tsv --fetch http://{id}/a.jpg", 2, &["host"]).await;
}

#[tokio::test]
async fn open_images_first_line_and_tabs_in_a_csv_do_not_mislead() {
    let (scratch, site) = (Scratch::new(), Site::start());
    scratch.write("open.tsv", format!("TsvHttpData-1.0\n{}\t9\tx\n", site.url("a")));
    ingest(&scratch, "open.tsv").await;
    assert_eq!(table(&scratch, "blob").await, ["body of a"]);
    drop_table(&scratch);
    scratch.write("tabs.csv", format!("caption\turl\n\"a\" cat\t{}\n", site.url("a")));
    assert_says(&scratch, "tabs.csv", 1, &["--format", "tsv"]).await;
}
