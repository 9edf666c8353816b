# Posts a topic's messages to a URL. The schema must be migrated, as by relay.yaml. The Secret order-webhook
# holds url and password, of a role with a consumer's privileges, and signing-secret.
apiVersion: apps/v1
kind: Deployment
metadata: {name: order-webhook}
spec:
  replicas: 2
  selector: {matchLabels: {app: order-webhook}}
  template:
    metadata: {labels: {app: order-webhook}}
    spec:
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true}
      containers:
        - name: relay
          image: relay # docker build --target relay, pushed to your registry
          args: [forward, --consumer=to-billing, --topic=orders, "--url=http://billing:8080/events"]
          env:
            - {name: KAFKA_BROKERS, value: "kafka:9092"} # without this, it reads the outbox itself
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: order-webhook, key: url}}}
            - {name: DATABASE_PASSWORD_FILE, value: /secrets/password}
            - {name: WEBHOOK_SECRET_FILE, value: /secrets/signing-secret}
          volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
          ports: [{name: admin, containerPort: 9464}]
          livenessProbe: {httpGet: {path: /healthz, port: admin}}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, timeoutSeconds: 4}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      volumes: [{name: secrets, secret: {secretName: order-webhook}}]
