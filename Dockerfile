# docker build --target cpu -t certmark .        (the default)
# docker build --target cuda -t certmark:cuda .  (needs only the NVIDIA driver on the host)

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 CERTMARK_DATA=/data
# Numba cannot start without a writable cache, and the home folder may be read-only.
ENV NUMBA_CACHE_DIR=/tmp/numba
RUN useradd --create-home --uid 10001 certmark \
    && install -d -o certmark -m 700 /data /blobs
WORKDIR /home/certmark
EXPOSE 8000
ENTRYPOINT ["certmark"]
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS cuda
RUN --mount=type=bind,target=/source pip install "/source[mlflow]"
USER 10001

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu "torch==2.14.*" "torchvision==0.29.*"
RUN --mount=type=bind,target=/source pip install "/source[mlflow]"
USER 10001
