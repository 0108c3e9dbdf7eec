# `make image` builds this, from the repository's root. So does:
#   docker build -f deploy/Dockerfile -t headway:cpu .
#   docker build -f deploy/Dockerfile -t headway:gpu --build-arg DEVICE=gpu .
# CUDA 13 needs driver 580. For a CUDA 12 driver, name its version, as in --build-arg CUDA_VERSION=12.6.3:
# NVIDIA's runtime may refuse an image of a later CUDA than the driver's.
ARG DEVICE=cpu
ARG CUDA_VERSION=13.0.0
# Any Debian or Ubuntu whose python3 is 3.11 to 3.13, and the same in a toolchain and its runtime.
ARG CPU_IMAGE=docker.io/library/ubuntu:24.04
ARG GPU_TOOLCHAIN_IMAGE=docker.io/nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04
ARG GPU_RUNTIME_IMAGE=docker.io/nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04

FROM ${CPU_IMAGE} AS toolchain-cpu
FROM ${GPU_TOOLCHAIN_IMAGE} AS toolchain-gpu
FROM ${CPU_IMAGE} AS runtime-cpu
FROM ${GPU_RUNTIME_IMAGE} AS runtime-gpu

FROM toolchain-${DEVICE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
WORKDIR /opt/headway
COPY CMakeLists.txt LICENSE Makefile README.md constraints.txt pyproject.toml ./
COPY deploy/image.mk deploy/
COPY kernels kernels
COPY protos protos
COPY services services
ARG DEVICE
# A build sees no driver, so by default Paddle's wheel follows the toolchain's nvcc.
ARG PADDLE_CUDA=
RUN make install .venv/.extra-tracing EDITABLE= DEVICE=${DEVICE} PADDLE_CUDA=${PADDLE_CUDA}

FROM runtime-${DEVICE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp headway \
    && install --directory --owner headway /models
COPY --from=build /opt/headway/.venv /opt/headway/.venv
ENV PATH=/opt/headway/.venv/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/models/.cache
USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["headway"]
# It stops at once without a key: pass -e HEADWAY_API_KEY=..., or else -e HEADWAY_NO_API_KEY=1.
CMD ["serve", "--host", "0.0.0.0"]
