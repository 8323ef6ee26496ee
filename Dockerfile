# The builder's glibc must be no newer than the runtime's.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
ARG CARGO_BUILD_JOBS=default
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
# Not built, but cargo refuses a manifest whose targets are missing.
COPY benches benches
COPY examples examples
COPY config/full.toml config/
COPY templates templates
COPY src src
RUN --mount=type=cache,target=/src/target \
    cargo build --profile dist --locked --bin crawlgate \
    && cp target/dist/crawlgate /crawlgate

FROM ${RUNTIME_IMAGE}
# Sites are verified with the system's roots, and a site's `hours` name a time zone.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 crawlgate \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/crawlgate --shell /usr/sbin/nologin crawlgate \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/crawlgate
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/crawlgate/
COPY --from=build /crawlgate /usr/local/bin/crawlgate

# On this address the gate will not start until clients.allow or a password says who may use it.
ENV CRAWLGATE_LISTEN=0.0.0.0:3128 \
    CRAWLGATE_STATE_DIR=/var/lib/crawlgate
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /var/lib/crawlgate
EXPOSE 3128 3129
HEALTHCHECK --interval=15s --timeout=5s --start-period=10s CMD ["crawlgate", "status"]
ENTRYPOINT ["crawlgate"]
CMD ["serve"]
