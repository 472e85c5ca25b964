//! Changes or checks each staged body, on a pool of threads and within the memory budget.

mod body_reader;
mod interface;
mod pool;
mod working_memory;

pub use body_reader::BodyReader;
pub use interface::{
    Call, ColumnTransform, Rejection, Transform, TransformInput, Transformed, parse_column,
};
pub(crate) use pool::TransformPool;
pub use working_memory::WorkingMemory;
