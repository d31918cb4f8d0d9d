# The settings of every pod. Put in your bucket, database and images, and then:
#   kubectl create configmap modelyard-settings --namespace modelyard --from-file deploy/modelyard.yaml
store:
  url: s3://my-bucket/modelyard
registry:
  url: postgresql://modelyard@postgres/modelyard
automation:
  run_start_seconds: 900  # a run's pod may wait for a node, and then pull the image

compute:
  default: small
  profiles:
    small: {kind: kubernetes, image: "modelyard:0.1.0-cpu", secrets: [modelyard-store], cpus: 4, memory: 8Gi}
    large:
      kind: kubernetes
      image: modelyard:0.1.0-cuda
      secrets: [modelyard-store]
      gpus: 1
      memory: 64Gi
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      schedule_seconds: 600

serving:
  default: small
  profiles:
    small: {kind: kubernetes, image: "modelyard:0.1.0-cpu", secrets: [modelyard-store], cpus: 2, memory: 4Gi}
