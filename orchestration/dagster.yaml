# `modelyard up` writes a copy of this into the home, with the settings applied.
telemetry:
  enabled: false

nux:
  enabled: false

concurrency:
  runs:
    max_concurrent_runs: -1
    # Only long runs are capped, so that retirement can always run.
    tag_concurrency_limits:
      - {key: modelyard/kind, value: submission, limit: 8}
      - {key: modelyard/kind, value: scores, limit: 2}
      - {key: dagster/backfill, limit: 2}

run_coordinator:
  module: dagster.core.run_coordinator
  class: QueuedRunCoordinator
  config:
    dequeue_interval_seconds: 1
    # Do not set max_user_code_failure_retries. A launch that timed out still starts its worker, which fails the run
    # if that has been queued again.

sensors:
  use_threads: true
  num_workers: 4

retention:
  sensor:
    purge_after_days: {skipped: 1, failure: 30, success: 30}
  schedule:
    purge_after_days: 30
