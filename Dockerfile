# The server. It needs neither torch nor a GPU, so it is built without CUDA. See docs/deployment.md.
ARG PYTHON_VERSION=3.12

FROM python:${PYTHON_VERSION} AS build
# Each names a folder plugins/storage_NAME.
ARG TIERS="disk s3 valkey"
ENV KVPLUG_CUDA=OFF
WORKDIR /src
COPY pyproject.toml CMakeLists.txt README.md ./
COPY csrc csrc
COPY kvplug kvplug
COPY plugins plugins
# One command, or pip would look for kvplug on an index.
RUN python -m venv /opt/kvplug \
    && /opt/kvplug/bin/pip install --no-cache-dir . $(for tier in $TIERS; do echo ./plugins/storage_$tier; done)

FROM python:${PYTHON_VERSION}-slim
COPY --from=build /opt/kvplug /opt/kvplug
ENV PATH=/opt/kvplug/bin:$PATH
# The build fails here if this smaller image lacks a library that the extension needs.
RUN kvplug --version \
    && groupadd --gid 2000 kvplug \
    && useradd --uid 2000 --gid 2000 --no-create-home kvplug \
    && install -d -o 2000 -g 2000 -m 0750 /run/kvplug /var/cache/kvplug
USER 2000:2000
ENTRYPOINT ["kvplug"]
CMD ["serve"]
