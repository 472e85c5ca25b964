//! Joins clicks against a table of 200 KB images, caching first bytes and then descriptors.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use blobflow::arrow::array::cast::AsArray;
use blobflow::arrow::array::{ArrayRef, Int64Array, LargeBinaryArray};
use blobflow::lookup::{LookupJoin, Resolver};
use blobflow::prelude::*;

const IMAGES: i64 = 1000;
const IMAGE_BYTES: usize = 200_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let images = Table::new(dir.path(), "images")?;

    let job = Job::builder(dir.path().join("write")).build();
    job.source("images", Iter::new(0..IMAGES))
        .map(image_row)
        .sink("table", BlobSink::new(images.clone()).inline("image", "image"));
    job.start().await?.wait().await?;

    let bytes = join(&images, &dir.path().join("bytes"), false).await?;
    let descriptors = join(&images, &dir.path().join("descriptors"), true).await?;
    println!(
        "cache of {IMAGES} images: {bytes} bytes with the images, {descriptors} bytes with \
         descriptors, {} times smaller",
        bytes / descriptors
    );
    Ok(())
}

/// Prints the size of each clicked image, and returns the size of the join's cache on disk.
async fn join(images: &Table, state: &Path, as_descriptor: bool) -> Result<u64, Box<dyn Error>> {
    let clicked: ArrayRef = Arc::new(Int64Array::from(vec![7, 512, 999_999]));
    let job = Job::builder(state).build();
    let clicks =
        job.source("clicks", Iter::new([RecordBatch::try_from_iter([("image_id", clicked)])?]));

    let mut joined = LookupJoin::left(images.clone())
        .on("image_id", "id")
        .blob_as_descriptor(as_descriptor)
        .apply("join", clicks)
        .await?;
    if as_descriptor {
        let resolver = Resolver::open(images).await?;
        joined = joined.apply("resolve", move || resolver.operator(["image"]));
    }
    joined.for_each(move |batch| {
        let images = batch["image"].as_binary::<i64>();
        let sizes: Vec<_> = images.iter().map(|image| image.map(<[u8]>::len)).collect();
        println!("blob_as_descriptor({as_descriptor}) gives images of {sizes:?} bytes");
    });

    let running = job.start().await?;
    let cache_bytes = running.metrics().counter("join.cache_bytes.0");
    running.wait().await?;
    Ok(cache_bytes.get())
}

fn image_row(id: i64) -> RecordBatch {
    let image = LargeBinaryArray::from_iter_values([vec![id as u8; IMAGE_BYTES]]);
    let columns: [(_, ArrayRef); 2] =
        [("id", Arc::new(Int64Array::from(vec![id]))), ("image", Arc::new(image))];
    RecordBatch::try_from_iter(columns).expect("the columns have one row each")
}
