//! Writes rows as Parquet files, which no snapshot names yet.

pub mod key_file;
pub mod row_writer;
