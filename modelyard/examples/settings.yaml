# The settings of this home. Left as they are, everything runs on this machine.
# To change one, remove the '#' before its lines. `modelyard doctor` checks the result.
format_version: 1

# The Dagster UI. It has no login, so keep it on loopback or behind a proxy that has one.
#ui:
#  host: 127.0.0.1
#  port: 3000

# The one address for clients and voters. Any host but loopback needs `modelyard keys create`.
#gateway:
#  host: 127.0.0.1
#  port: 8800

# How many models train at once. The rest queue.
#compute:
#  training_slots: 2

# Stop an endpoint that had no request for this long. The next request starts it again.
#serving:
#  idle_seconds: 900

# How long a retired model keeps its endpoint and checkpoint.
#automation:
#  teardown_grace_seconds: 3600

# When a model in an arena is retired. With dry_run, that is only reported.
#arena_defaults:
#  retirement:
#    dry_run: true
#    max_live: 5

# Pickled weights and a model's own code can run anything, so both are refused until you allow them.
#trust:
#  allow_pickle: false
#  allow_remote_code: false

# Beyond one machine: artifacts in S3 and the registry in PostgreSQL. Keep passwords in the environment.
#store:
#  url: s3://my-bucket/modelyard
#registry:
#  url: postgresql://modelyard@localhost/modelyard
