use serde_json::json;

use super::{assert_refused, done, shown};
use crate::erase::{KINDS, erase, ingest_rows};
use crate::support::Scratch;

/// For each row, the first row of its group.
async fn groups(scratch: &Scratch) -> Vec<usize> {
    let ids = shown(scratch, "blob_group").await;
    ids.iter().map(|id| ids.iter().position(|it| it == id).unwrap()).collect()
}

#[tokio::test]
async fn equal_bodies_share_a_group_that_later_runs_keep() {
    for kind in KINDS {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(0, "a"), (1, "b"), (2, "a"), (3, "c")], kind).await;
        let found = done(&scratch, "dedupe").await;
        let counts =
            json!([found["groups"], found["duplicates"], found["largest"], found["hashed"]]);
        assert_eq!(counts, json!([3, 1, 2, 4]));
        let (ids, marks) =
            (shown(&scratch, "blob_group").await, shown(&scratch, "blob_duplicate").await);
        assert_eq!(groups(&scratch).await, [0, 1, 0, 3]);
        assert!(marks[0] != marks[2] && marks[1] == "false" && marks[3] == "false", "{marks:?}");
        assert_eq!(done(&scratch, "dedupe").await["snapshot"], json!(null));

        ingest_rows(&scratch, &[(4, "b"), (5, "d")], kind).await;
        done(&scratch, "dedupe").await;
        assert_eq!(groups(&scratch).await, [0, 1, 0, 3, 1, 5]);
        assert_eq!(shown(&scratch, "blob_group").await[..4], ids);
        assert_eq!(shown(&scratch, "blob_duplicate").await[..4], marks);

        // The row that is left takes the place of the one that was kept.
        erase(&scratch, "id", "1", &[], 0).await;
        done(&scratch, "dedupe").await;
        let marks = shown(&scratch, "blob_duplicate").await;
        assert_eq!([&marks[1], &marks[4]], ["-", "false"]);
        assert_eq!(shown(&scratch, "blob_group").await[4], ids[1]);
    }
}

#[tokio::test]
async fn it_refuses_what_it_cannot_do() {
    let scratch = Scratch::new();
    ingest_rows(&scratch, &[(0, "a"), (1, "b")], &[]).await;
    assert_refused(&scratch, "dedupe --near 30", "within 16").await;
    assert_refused(&scratch, "dedupe --column url", "BLOB columns are").await;
    assert_refused(&scratch, "dedupe --memory 10", "--memory").await;
}

#[cfg(feature = "image")]
#[tokio::test]
async fn near_images_are_grouped_and_the_largest_is_kept() {
    let picture = |seed, side: u32| {
        let (mut image, mut random) =
            (crate::images::bmp(side, side), fastrand::Rng::with_seed(seed));
        let (tiles, side) = ([(); 64].map(|()| random.u8(..)), side as usize);
        for (at, pixel) in image[54..].chunks_mut(3).enumerate() {
            pixel.fill(tiles[at / side * 8 / side * 8 + at % side * 8 / side]);
        }
        image
    };
    let plain = |grey| [&picture(1, 64)[..54], &[grey; 64 * 64 * 3]].concat();
    let page = || b"<html>".to_vec();
    let bodies = [
        picture(1, 64),
        picture(1, 128),
        picture(2, 64),
        picture(1, 96),
        page(),
        page(),
        plain(60),
        plain(200),
    ];
    let scratch = Scratch::new();
    let line =
        |(id, body)| format!("{id},{}\n", scratch.write(&format!("in/{id}"), body).display());
    scratch
        .write("urls.csv", format!("id,url\n{}", (0..).zip(bodies).map(line).collect::<String>()));
    done(&scratch, "ingest urls.csv --allow-files in").await;
    done(&scratch, "dedupe").await;
    assert_eq!(groups(&scratch).await, [0, 1, 2, 3, 4, 4, 6, 7]);

    assert_eq!(done(&scratch, "dedupe --near 4").await["regrouped"], 2);
    assert_eq!(groups(&scratch).await, [0, 0, 2, 0, 4, 4, 6, 7]);
    let marks = shown(&scratch, "blob_duplicate").await;
    assert!(marks[..4] == ["true", "false", "false", "true"] && marks[4] != marks[5], "{marks:?}");
    assert_eq!(shown(&scratch, "blob_width").await[..6], ["64", "128", "64", "96", "-", "-"]);
    assert_eq!(done(&scratch, "update --images").await["rows"], 0);
    assert_eq!(done(&scratch, "dedupe").await["snapshot"], json!(null));
    assert_eq!(done(&scratch, "dedupe --regroup").await["duplicates"], 1);
    assert_eq!(groups(&scratch).await, [0, 1, 2, 3, 4, 4, 6, 7]);
}

#[cfg(feature = "image")]
#[tokio::test]
async fn an_image_that_an_ingest_would_write_again_is_described_as_it_is_stored() {
    let (scratch, mut image) = (Scratch::new(), crate::images::bmp(8, 8));
    // Few programs open a BMP with 2 bits for each pixel.
    image[28] = 2;
    image[10] += 16;
    scratch.write("urls.csv", format!("id,url\n0,{}\n", scratch.write("in/0", image).display()));
    done(&scratch, "ingest urls.csv --allow-files in").await;
    done(&scratch, "dedupe --near 4").await;
    assert_eq!(shown(&scratch, "blob_format").await, ["bmp"]);
}

#[cfg(feature = "image")]
#[tokio::test]
async fn plain_images_stay_apart_where_no_body_is_hashed() {
    let scratch = Scratch::new();
    let line = |grey: u8| {
        let image = [&crate::images::bmp(64, 64)[..54], &[grey; 64 * 64 * 3]].concat();
        format!("{grey},{}\n", scratch.write(&format!("in/{grey}"), image).display())
    };
    scratch.write("urls.csv", format!("id,url\n{}{}", line(60), line(200)));
    done(&scratch, "ingest urls.csv --allow-files in --images --details phash").await;
    done(&scratch, "dedupe --near 4").await;
    assert_eq!(shown(&scratch, "blob_duplicate").await, ["false"; 2]);
}
