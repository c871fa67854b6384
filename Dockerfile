# This image has no C compiler, so the build fetches one for the core.
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY backends backends
COPY exporter exporter
COPY server server
ARG EXTRAS=formats
RUN python -m venv /app && /app/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.12-slim
COPY --from=build /app /app
RUN useradd --uid 10001 --create-home kvexport && install -d -o kvexport /data
ENV PATH=/app/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["kvexport"]
# Give it KVEXPORT_API_KEYS, or KVEXPORT_NO_AUTH=1 to serve without keys.
CMD ["serve", "--host", "0.0.0.0"]
