# Untested: CI has no Docker. It installs with the commands that CI runs. See docs/operating.md.
FROM python:3.11-slim-bookworm

COPY . /source
RUN python -m venv /opt/pgveil \
    && /opt/pgveil/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source \
    && /opt/pgveil/bin/python /source/scripts/install_postgres.py \
    && rm -rf /source /var/lib/apt/lists/*

# The stage needs the source's locale.
ARG LOCALE=en_US
RUN localedef --inputfile "$LOCALE" --charmap UTF-8 "$LOCALE.UTF-8" \
    && useradd --uid 10001 --create-home pgveil

USER pgveil
ENV PATH=/opt/pgveil/bin:$PATH PGVEIL_LISTEN=0.0.0.0:6543
EXPOSE 6543 6544
ENTRYPOINT ["pgveil"]
CMD ["serve"]
