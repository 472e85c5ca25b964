//! Programs written against a release still compile. The compiler does the checking.

#![allow(dead_code, deprecated, clippy::all)]

/// Names the items by both of their paths. Using one is ambiguous unless the two are the same item.
macro_rules! paths {
    ($($facade:ident)::+, $($home:ident)::+, $names:tt) => {
        mod facade {
            pub use $($facade)::+::$names;
        }
        mod home {
            pub use $($home)::+::$names;
        }
        #[allow(unused_imports)]
        pub use self::{facade::*, home::*};
    };
}

macro_rules! implements {
    ($type:ty: $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            check::<$type>();
        };
    };
}

#[rustfmt::skip]
#[allow(unused_imports)]
mod signatures;
#[rustfmt::skip]
mod traits;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::{Debug, Display};
use std::fs::File;
use std::hash::Hash;
use std::io::{self, Read, Seek, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use blobflow::arrow::array::RecordBatch;
use blobflow::arrow::schema::{ArrowError, DataType, SchemaRef};
use bytes::Bytes;
use futures::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Checks the type of a field.
fn is<T>(_: &T) {}

#[allow(unused_imports)]
mod prelude {
    use blobflow::prelude::{
        BlobSink, Fetch, Fetcher, Files, Ingest, Iter, Job, JobHandle, Load, NullPolicy, Operator,
        Outcome, RecordBatch, Recovery, Retention, Router, Saved, Sink, SinkWriter, Snapshot,
        Source, Storage, Stream, Summary, Table, TaskContext, TaskError, async_trait,
    };
}

mod conversions {
    use blobflow::runtime::{Cancelled, StateDir, TaskError};

    use super::*;

    implements!(StateDir: From<PathBuf> + From<String> + From<&'static Path> + From<&'static str>);
    implements!(TaskError: From<Cancelled> + From<io::Error> + From<ArrowError>);
}

/// Reason codes are stored in tables, and `retry --reason` takes them.
#[test]
fn reasons_keep_their_codes() {
    use blobflow::fetch::Reason::{self, *};
    let released = [
        (NotFound, "not_found"),
        (Http4xx, "http_4xx"),
        (Http5xx, "http_5xx"),
        (InvalidUri, "invalid_uri"),
        (Dns, "dns"),
        (Resolver, "resolver"),
        (Tls, "tls"),
        (Connect, "connect"),
        (Timeout, "timeout"),
        (Protocol, "protocol"),
        (Body, "body"),
        (Changed, "changed"),
        (TooLarge, "too_large"),
        (Redirect, "redirect"),
        (Refused, "refused"),
        (Unreadable, "unreadable"),
        (OptedOut, "opted_out"),
        (RobotsTxt, "robots_txt"),
        (HashMismatch, "hash_mismatch"),
    ];
    for (reason, code) in released {
        assert_eq!(reason.as_str(), code);
        assert!(Reason::ALL.contains(&reason), "{code}");
    }
}
