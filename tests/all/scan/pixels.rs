//! Images in a scan.

use blobflow::image::{Images, ResizeMode};
use blobflow::scan::Scan;

use super::{all_rows, arrow_rows, bytes_of, id_of};
use crate::images::bmp;
use crate::retry::ingest;
use crate::support::{Cell, Scratch};

/// Row 0 is no image. The others are black on the left and white on the right.
async fn halves(rows: usize) -> Scratch {
    let (scratch, mut image) = (Scratch::new(), bmp(16, 8));
    image[54..]
        .iter_mut()
        .enumerate()
        .for_each(|(at, it)| *it = if at / 3 % 16 < 8 { 0 } else { 255 });
    let files = [scratch.write("in/bad", "<html>"), scratch.write("in/good", image)];
    let lines: String =
        (0..rows).map(|id| format!("{id},{}\n", files[id.min(1)].display())).collect();
    scratch.write("urls.csv", format!("id,url\n{lines}"));
    ingest(&scratch, &["urls.csv", "--allow-files", "in"]).await;
    scratch
}

#[tokio::test]
async fn the_image_flags_give_files_or_pixels_and_a_bad_image_is_null_with_its_reason() {
    let scratch = halves(2).await;
    let scan = async |flags: &str| {
        let words: Vec<_> =
            ["scan", "--output-format", "arrow"].into_iter().chain(flags.split(' ')).collect();
        let mut rows = arrow_rows(&bytes_of(scratch.command(&words)).await);
        rows.sort_by_key(id_of);
        rows
    };
    let rows = scan("--resize 4 --encode png").await;
    assert!(rows[0]["blob"] == Cell::Null && rows[0]["blob_error"].text().starts_with("not_image"));
    assert!(matches!(&rows[1]["blob"], Cell::Bytes(file) if file.starts_with(b"\x89PNG")));
    assert_eq!([rows[1]["blob_width"].text(), rows[1]["blob_original_width"].text()], ["8", "16"]);

    let rows = scan("--resize 8 --pixels --select id,blob,blob_height").await;
    assert_eq!(rows[1]["blob"], Cell::Bytes([[0; 12], [255; 12]].concat().repeat(8)));
    assert!(rows[1].keys().eq(["blob", "blob_height", "id"]));
    let refusal = scratch.run(&["scan", "--pixels", "--resize", "4", "--random-crop=2"], 2).await.1;
    assert!(refusal.contains("--random-crop"), "{refusal}");
}

#[tokio::test]
async fn random_crops_and_flips_follow_the_seed_and_the_row_and_not_the_share() {
    let scratch = halves(40).await;
    let images =
        Images::builder().resize(4, ResizeMode::Crop).build().unwrap().rgb_pixels().unwrap();
    let pixels = async |transform: &blobflow::image::RgbPixels, seed, shares| {
        let mut rows = Vec::new();
        for index in 0..shares {
            let scan = Scan::new(scratch.table()).transform("blob", transform.clone());
            rows.extend(all_rows(scan.shuffle(seed).shard(index, shares)).await.unwrap());
        }
        rows.sort_by_key(id_of);
        rows.into_iter().skip(1).map(|row| row["blob"].clone()).collect::<Vec<_>>()
    };
    let flipped = pixels(&images.clone().random_flip(true), 1, 1).await;
    let starts_white =
        |it: &&Cell| matches!(it, Cell::Bytes(bytes) if bytes[0] == 255 && bytes[11] == 0);
    assert!((10..30).contains(&flipped.iter().filter(starts_white).count()));
    let crops = images.random_crop(0.08).unwrap();
    let cropped = pixels(&crops, 1, 1).await;
    assert!(cropped.iter().collect::<std::collections::BTreeSet<_>>().len() > 10);
    assert_eq!(cropped, pixels(&crops, 1, 3).await);
    assert_ne!(cropped, pixels(&crops, 2, 1).await);
}
