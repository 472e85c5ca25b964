//! Compiles the manual's Rust examples as doctests, which makes them the test of the released API.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guides/cancellation.md")]
struct Cancellation;

#[doc = include_str!("../docs/guides/catalog.md")]
struct Catalog;

#[doc = include_str!("../docs/guides/event-time.md")]
struct EventTime;

#[cfg_attr(feature = "kafka", doc = include_str!("../docs/guides/kafka.md"))]
struct Kafka;

#[doc = include_str!("../docs/guides/lookup-join.md")]
struct LookupJoin;

#[doc = include_str!("../docs/guides/monitoring.md")]
struct Monitoring;

#[doc = include_str!("../docs/guides/operators.md")]
struct Operators;

#[doc = include_str!("../docs/guides/partitions.md")]
struct Partitions;

#[doc = include_str!("../docs/guides/pipelines.md")]
struct Pipelines;

#[doc = include_str!("../docs/guides/reading.md")]
struct Reading;

#[doc = include_str!("../docs/guides/sources-and-sinks.md")]
struct SourcesAndSinks;

#[doc = include_str!("../docs/guides/state.md")]
struct State;

#[doc = include_str!("../docs/guides/testing.md")]
struct Testing;

#[doc = include_str!("../docs/guides/timers.md")]
struct Timers;

#[cfg_attr(feature = "image", doc = include_str!("../docs/guides/transforms.md"))]
struct Transforms;
