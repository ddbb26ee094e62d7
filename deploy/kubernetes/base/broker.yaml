apiVersion: v1
kind: Service
metadata:
  name: broker-a
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: broker-a
spec:
  clusterIP: None
  # Brokers must reach each other before any of them can be ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: broker-a
  ports:
    - {name: keelmq, port: 10911}
    - {name: metrics, port: 9881}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: broker-a
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: broker-a
spec:
  replicas: 3
  serviceName: broker-a
  # No broker is ready until the others have started.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: broker-a
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelmq
        app.kubernetes.io/component: broker-a
    spec:
      # At SIGTERM a leader hands over, and each broker flushes its log.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: keelmq
                  app.kubernetes.io/component: broker-a
      containers:
        - name: broker
          image: keelmq
          # The pod's ordinal is its id. The first three found the group, and later ones join it.
          command:
            - sh
            - -ec
            - |
              id=${POD##*-}
              if [ "$id" -lt 3 ] && [ -n "$FOUNDERS" ]; then
                exec keelmq broker --id "$id" --peers "$FOUNDERS"
              fi
              exec keelmq broker --id "$id" --join
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DOMAIN
              value: broker-a.$(NAMESPACE).svc
            # Empty this once the members have changed, so that a new volume always joins.
            - name: FOUNDERS
              value: 0=broker-a-0.$(DOMAIN):10911,1=broker-a-1.$(DOMAIN):10911,2=broker-a-2.$(DOMAIN):10911
            - name: KEELMQ_NAME
              value: broker-a
            - name: KEELMQ_REPLICATION
              value: raft
            - name: KEELMQ_DATA
              value: /var/lib/keelmq/data
            - name: KEELMQ_ADVERTISE
              value: $(POD).$(DOMAIN):10911
            - name: KEELMQ_LISTEN
              value: 0.0.0.0:10911
            - name: KEELMQ_HTTP_LISTEN
              value: 0.0.0.0:9881
            - name: KEELMQ_NAMESRV
              value: namesrv-0.namesrv.$(NAMESPACE).svc:9876,namesrv-1.namesrv.$(NAMESPACE).svc:9876
            - name: KEELMQ_AUTH_FILE
              value: /etc/keelmq/auth.toml
            - name: KEELMQ_TOKEN_FILE
              value: /etc/keelmq/cluster.token
            - name: KEELMQ_TLS_CERT
              value: /etc/keelmq/host.pem
            - name: KEELMQ_TLS_CA
              value: /etc/keelmq/ca.pem
          ports:
            - {name: keelmq, containerPort: 10911}
            - {name: metrics, containerPort: 9881}
          # The port opens once the log has been read, so this allows an hour.
          startupProbe:
            httpGet: {port: metrics, path: /healthz, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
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
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/keelmq, readOnly: true}
            - {name: data, mountPath: /var/lib/keelmq}
      volumes:
        - name: secret
          secret:
            secretName: keelmq
            defaultMode: 288  # This is 0440, for the pod's fsGroup.
            items:
              - {key: auth.toml, path: auth.toml}
              - {key: ca.pem, path: ca.pem}
              - {key: cluster.token, path: cluster.token}
              - {key: host.pem, path: host.pem}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: broker-a
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: broker-a
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: broker-a
