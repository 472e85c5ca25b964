//! The builder methods that `Download` and `Export` share.

/// Declares them for a type whose field `samples` is a `SampleSettings`.
macro_rules! sample_methods {
    () => {
        /// Adds this column's text to each sample as `txt`. NULL gives an empty text.
        pub fn caption(mut self, column: impl Into<String>) -> Self {
            self.samples.caption = Some(column.into());
            self
        }

        /// Gives every BLOB this extension. By default it is guessed from the first bytes, else the URL.
        pub fn extension(mut self, extension: impl Into<String>) -> Self {
            self.samples.extension = Some(extension.into());
            self
        }

        /// Gives this extension to the BLOBs of one column, unless [`Self::extension`] is set.
        pub fn extension_of(mut self, column: &str, extension: &str) -> Self {
            self.samples.column_extensions.push((column.into(), extension.into()));
            self
        }

        /// Skips a row unless each of its BLOB columns has a value. By default one is enough.
        pub fn require_every_blob(mut self, required: bool) -> Self {
            self.samples.needs_every_blob = required;
            self
        }
    };
}

pub(super) use sample_methods;
