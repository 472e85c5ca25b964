# The command with Kafka, for the Kubernetes recipe in docs/guides/deployment.md.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin blobflow --features avif,kafka-tls,kafka-zstd

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/blobflow /usr/local/bin/
USER 65534:65534
ENTRYPOINT ["blobflow"]
