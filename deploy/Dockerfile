# From the repository's root:
#   docker build -f deploy/Dockerfile -t headway:cpu .
#   docker build -f deploy/Dockerfile -t headway:gpu --build-arg DEVICE=gpu .
ARG DEVICE=cpu

FROM ubuntu:24.04 AS toolchain-cpu
FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS toolchain-gpu
FROM ubuntu:24.04 AS runtime-cpu
FROM nvidia/cuda:13.0.0-base-ubuntu24.04 AS runtime-gpu

FROM toolchain-${DEVICE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
WORKDIR /opt/headway
COPY CMakeLists.txt LICENSE Makefile README.md constraints.txt pyproject.toml ./
COPY kernels kernels
COPY protos protos
COPY services services
ARG DEVICE
RUN make install .venv/.extra-tracing DEVICE=${DEVICE}

FROM runtime-${DEVICE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp headway \
    && install --directory --owner headway /models
COPY --from=build /opt/headway/.venv /opt/headway/.venv
COPY --from=build /opt/headway/services /opt/headway/services
ENV PATH=/opt/headway/.venv/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["headway"]
CMD ["serve", "--host", "0.0.0.0"]
