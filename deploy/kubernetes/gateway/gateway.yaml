apiVersion: v1
kind: Service
metadata:
  name: gateway
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: gateway
spec:
  clusterIP: None
  # Clients are told of a gateway as soon as it starts, and must find its name.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: gateway
  ports:
    - {name: kafka, port: 9092}
    - {name: metrics, port: 9883}
---
# Gateways store nothing. This is a StatefulSet because clients must reach each one by name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gateway
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: gateway
spec:
  replicas: 2
  serviceName: gateway
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelmq
        app.kubernetes.io/component: gateway
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: keelmq
              app.kubernetes.io/component: gateway
      containers:
        - name: gateway
          image: keelmq
          args: [gateway]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: KEELMQ_ADVERTISE
              value: $(POD).gateway.$(NAMESPACE).svc:9092
            - name: KEELMQ_LISTEN
              value: 0.0.0.0:9092
            - name: KEELMQ_HTTP_LISTEN
              value: 0.0.0.0:9883
            - name: KEELMQ_NAMESRV
              value: namesrv-0.namesrv.$(NAMESPACE).svc:9876,namesrv-1.namesrv.$(NAMESPACE).svc:9876
            - name: KEELMQ_TOKEN_FILE
              value: /etc/keelmq/cluster.token
            - name: KEELMQ_TLS_CERT
              value: /etc/keelmq/host.pem
            - name: KEELMQ_TLS_CA
              value: /etc/keelmq/ca.pem
          ports:
            - {name: kafka, containerPort: 9092}
            - {name: metrics, containerPort: 9883}
          startupProbe:
            httpGet: {port: metrics, path: /healthz, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {port: metrics, path: /healthz, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /readyz, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/keelmq, readOnly: true}
      volumes:
        - name: secret
          secret:
            secretName: keelmq
            defaultMode: 288  # This is 0440, for the pod's fsGroup.
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: cluster.token, path: cluster.token}
              - {key: host.pem, path: host.pem}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: gateway
