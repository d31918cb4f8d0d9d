# Values for Dagster's own Helm chart. Its version must be that of `dagster` in constraints.txt.
#   helm upgrade --install dagster dagster/dagster --version 1.13.27 \
#     --namespace modelyard --values deploy/dagster-values.yaml
global:
  serviceAccountName: modelyard
  postgresqlSecretName: modelyard-database

# The account and its rights are in rbac.yaml and dagster-rbac.yaml.
rbacEnabled: false
serviceAccount:
  create: false

# The database of registry.url, so that runs which the command line starts show in the UI too.
generatePostgresqlPasswordSecret: false
postgresql:
  enabled: false
  postgresqlHost: postgres
  postgresqlUsername: modelyard
  postgresqlDatabase: modelyard
  # SQLAlchemy 2.1 takes a plain postgresql:// for psycopg 3, and Dagster needs psycopg2.
  postgresqlScheme: postgresql+psycopg2

telemetry:
  enabled: false

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      runK8sConfig:
        # A run's pod is nearly idle while its worker trains, so an autoscaler would evict it to free the node.
        podTemplateSpecMetadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"

dagsterDaemon:
  runCoordinator:
    enabled: true
    type: QueuedRunCoordinator
    config:
      queuedRunCoordinator:
        maxConcurrentRuns: -1
        # Only long runs are capped, so that retirement can always run. These replace compute.max_runs.
        tagConcurrencyLimits:
          - {key: modelyard/kind, value: submission, limit: 8}
          - {key: modelyard/kind, value: scores, limit: 2}
          - {key: dagster/backfill, limit: 2}
  # The chart's monitoring would fail runs that wait 300 s for a node, and the command line's, which have no Job.
  # modelyard's upkeep_sensor does its work, by each run's heartbeat.
  runMonitoring:
    enabled: false
  runRetries:
    enabled: false  # each asset retries its own transient errors

dagster-user-deployments:
  enabled: true
  rbacEnabled: false
  serviceAccount:
    create: false
  deployments:
    - name: modelyard
      image: {repository: modelyard, tag: 0.1.0-cpu, pullPolicy: IfNotPresent}
      dagsterApiGrpcArgs: [--module-name, orchestration.definitions]
      port: 3030
      # Each run's pod gets all that follows.
      includeConfigInLaunchedRuns:
        enabled: true
      envSecrets:
        - name: modelyard-store
      env:
        - name: PGPASSWORD
          valueFrom:
            secretKeyRef: {name: modelyard-database, key: postgresql-password}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: modelyard-hub, key: HF_TOKEN, optional: true}
      resources:
        requests: {cpu: 500m, memory: 2Gi}
      volumeMounts:
        - {name: settings, mountPath: /var/lib/modelyard/modelyard.yaml, subPath: modelyard.yaml}
      volumes:
        - name: settings
          configMap: {name: modelyard-settings}
