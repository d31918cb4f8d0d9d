# The gateway. It starts only once there is an API key: see docs/kubernetes.md.
#   kubectl apply --namespace modelyard --filename deploy/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelyard-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: modelyard-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: modelyard-gateway}
    spec:
      serviceAccountName: modelyard  # it starts an endpoint that a request finds missing
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # longer than preStop and gateway.drain_seconds together
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: modelyard:0.1.0-cpu
          command: [python, -P, -m, modelyard.gateway, --host, 0.0.0.0, --port, "8800"]
          ports:
            - {name: http, containerPort: 8800}
          envFrom:
            - secretRef: {name: modelyard-store}
            - secretRef: {name: modelyard-hub, optional: true}
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: modelyard-database, key: postgresql-password}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          lifecycle:  # keep listening until the Service has stopped sending connections here
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /var/lib/modelyard/modelyard.yaml, subPath: modelyard.yaml}
      volumes:
        - name: settings
          configMap: {name: modelyard-settings}
---
apiVersion: v1
kind: Service
metadata:
  name: modelyard-gateway
spec:
  selector: {app.kubernetes.io/name: modelyard-gateway}
  ports:
    - {name: http, port: 80, targetPort: http}
