# The relay for one outbox, with a second replica that stands by. It needs two Secrets:
#
#   order-relay        url and password, of a role with the relay's privileges
#   order-relay-owner  url, with the password, of the role that owns the tables
apiVersion: apps/v1
kind: Deployment
metadata: {name: order-relay}
spec:
  replicas: 2
  selector: {matchLabels: {app: order-relay}}
  template:
    metadata: {labels: {app: order-relay}}
    spec:
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true}
      initContainers:
        - name: migrate
          image: relay # docker build --target relay, pushed to your registry
          args: [migrate]
          env:
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: order-relay-owner, key: url}}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      containers:
        - name: relay
          image: relay
          args: [run]
          env:
            - {name: KAFKA_BROKERS, value: "kafka:9092"}
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: order-relay, key: url}}}
            # A mounted Secret follows its changes, so a new password needs no restart.
            - {name: DATABASE_PASSWORD_FILE, value: /secrets/password}
          volumeMounts: [{name: secrets, mountPath: /secrets, readOnly: true}]
          ports: [{name: admin, containerPort: 9464}]
          livenessProbe: {httpGet: {path: /healthz, port: admin}}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, timeoutSeconds: 4}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      volumes: [{name: secrets, secret: {secretName: order-relay}}]
