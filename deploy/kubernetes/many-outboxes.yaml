# Two relays that divide the outboxes of all tenants' schemas between them. The Secrets are as in relay.yaml.
# Make the first schema beforehand, with `relay migrate --schema tenant_1`: the init container fails if none matches.
apiVersion: apps/v1
kind: Deployment
metadata: {name: tenant-relay}
spec:
  replicas: 2
  selector: {matchLabels: {app: tenant-relay}}
  template:
    metadata: {labels: {app: tenant-relay}}
    spec:
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true}
      initContainers:
        - name: migrate
          image: relay # docker build --target relay, pushed to your registry
          args: [migrate]
          env:
            - {name: PGONCE_SCHEMAS, value: "tenant_*"}
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: tenant-relay-owner, key: url}}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      containers:
        - name: relay
          image: relay
          args: [run]
          env:
            - {name: PGONCE_SCHEMAS, value: "tenant_*"}
            - {name: KAFKA_BROKERS, value: "kafka:9092"}
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: tenant-relay, key: url}}}
            # A mounted Secret follows its changes, so a new password needs no restart.
            - {name: DATABASE_PASSWORD_FILE, value: /secrets/password}
          volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
          ports: [{name: admin, containerPort: 9464}]
          livenessProbe: {httpGet: {path: /healthz, port: admin}}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, timeoutSeconds: 4}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      volumes: [{name: secrets, secret: {secretName: tenant-relay}}]
