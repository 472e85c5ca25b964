//! The sources of rows: [`Files`] for lists, and [`MessageFormat`] for the messages of a topic.

mod bad_records;
mod files;
mod messages;
mod reader;
mod schema;
pub(crate) mod survey;

pub use self::files::Files;
pub use self::messages::{Message, MessageDecoder, MessageError, MessageFormat};
