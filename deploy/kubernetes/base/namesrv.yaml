apiVersion: v1
kind: Service
metadata:
  name: namesrv
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: namesrv
spec:
  clusterIP: None
  # A name that is missing for a moment would stay missing in caches.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: namesrv
  ports:
    - {name: keelmq, port: 9876}
    - {name: metrics, port: 9882}
---
# NameServers store nothing. This is a StatefulSet because brokers must reach each one by name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: namesrv
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: namesrv
spec:
  replicas: 2
  serviceName: namesrv
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: namesrv
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelmq
        app.kubernetes.io/component: namesrv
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
              app.kubernetes.io/component: namesrv
      containers:
        - name: namesrv
          image: keelmq
          args: [namesrv]
          env:
            - name: KEELMQ_LISTEN
              value: 0.0.0.0:9876
            - name: KEELMQ_HTTP_LISTEN
              value: 0.0.0.0:9882
            - name: KEELMQ_AUTH_FILE
              value: /etc/keelmq/auth.toml
            - name: KEELMQ_TLS_CERT
              value: /etc/keelmq/host.pem
          ports:
            - {name: keelmq, containerPort: 9876}
            - {name: metrics, containerPort: 9882}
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
            requests: {cpu: 100m, memory: 128Mi}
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
              - {key: auth.toml, path: auth.toml}
              - {key: host.pem, path: host.pem}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: namesrv
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: namesrv
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: namesrv
