# Untested: CI has no Docker. See docs/operating.md.
services:
  pgveil:
    build: ..
    environment:
      PGVEIL_DATABASE: ${PGVEIL_DATABASE:?the URL of the source}
      PGVEIL_CONSOLE: 0.0.0.0:6544
      PGVEIL_CONSOLE_TOKEN: ${PGVEIL_CONSOLE_TOKEN:?16 or more characters}
      PGVEIL_TLS_CERT: /run/secrets/certificate
      PGVEIL_TLS_KEY: /run/secrets/key
      PGVEIL_LOG_FORMAT: json
    secrets: [certificate, key]
    ports:
      - "6543:6543"
      - "127.0.0.1:6544:6544"
    init: true  # It reaps what is left of a stage that has crashed.
    restart: unless-stopped
    stop_grace_period: 35s  # Longer than --drain-timeout.
    mem_limit: 4g
    healthcheck:
      # The certificate is for the public name, and this request never leaves the container.
      test:
        - CMD
        - python
        - -c
        - import ssl, urllib.request as r; r.urlopen('https://127.0.0.1:6544/health', context=ssl._create_unverified_context())
      interval: 10s
      timeout: 10s
      start_period: 30s

secrets:
  certificate: {file: ./cert.pem}
  key: {file: ./key.pem}
