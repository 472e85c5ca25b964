//! Joins a stream against a table, and turns BLOB descriptors into bytes.
//!
//! A [`LookupJoin`] can cache a table's BLOBs as descriptors, which are small whatever the size of
//! the objects. A [`Resolver`] then reads the bytes of just the rows that need them.
//!
//! ```no_run
//! use blobflow::lookup::{LookupJoin, Resolver};
//! use blobflow::source::Files;
//! use blobflow::table::Table;
//! use blobflow::runtime::Job;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let images = Table::new("/data/warehouse", "images")?;
//! let job = Job::builder("state").build();
//! let joined = LookupJoin::left(images.clone())
//!     .on("image_id", "id")
//!     .blob_as_descriptor(true)
//!     .route_by_key(4)
//!     .apply("images", job.source("clicks", Files::new("clicks/*.csv")))
//!     .await?;
//! let resolver = Resolver::open(&images).await?;
//! joined
//!     .apply("bytes", move || resolver.operator(["image"]))
//!     .for_each(|batch| println!("{} rows with their images", batch.num_rows()));
//! job.start().await?.wait().await?;
//! # Ok(()) }
//! ```

pub(crate) mod index;
mod join;
mod join_task;
mod keys;

#[cfg(test)]
mod tests;

pub use blobflow_table::{ReadError, ResolveError, Resolver};
pub use join::LookupJoin;
