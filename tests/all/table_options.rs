//! Table options that other engines refuse, or that blobflow cannot honour.
