# With DAGSTER_HOME set to this folder, Dagster keeps its history here across restarts.
telemetry:
  enabled: false

concurrency:
  runs:
    # Dagster runs ten at once. With these limits, long runs always leave room for a rollback.
    tag_concurrency_limits:
      - {key: modelyard/kind, value: submission, limit: 4}
      - {key: modelyard/kind, value: scores, limit: 2}
      - {key: dagster/backfill, limit: 2}
