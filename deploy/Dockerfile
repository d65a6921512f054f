# From the repository's root: docker build -f deploy/Dockerfile -t sidstream .
ARG PYTHON_IMAGE=python:3.15-slim-trixie

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/sidstream
ENV PATH=/opt/sidstream/bin:$PATH PIP_NO_CACHE_DIR=1

# hnswlib compiles for the CPU that builds it, and may crash on any other, unless it is told not to.
# It then has its SSE kernels, which every x86-64 CPU runs. Every new item is searched through it,
# so set this to -mavx if all of yours have AVX.
ARG HNSWLIB_FLAGS=""
RUN HNSWLIB_NO_NATIVE=1 CPPFLAGS="${HNSWLIB_FLAGS}" pip install --no-binary hnswlib hnswlib==0.8.0

# Such as [serve,dask].
ARG EXTRAS=""
COPY . /source
RUN pip install "/source${EXTRAS}"

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp sidstream \
    && install -d -o sidstream -g sidstream /var/lib/sidstream
COPY --from=build /opt/sidstream /opt/sidstream
# Numba compiles for the CPU that runs it, so its cache is filled at the first start and not here.
ENV PATH=/opt/sidstream/bin:$PATH \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    SIDSTREAM_METRICS__HOST=0.0.0.0
USER 10001:10001
WORKDIR /tmp
EXPOSE 8470 9464 9465 9466
ENTRYPOINT ["sidstream"]
CMD ["run"]
