apiVersion: v1
kind: Service
metadata:
  name: console
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: console
spec:
  selector:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: console
  ports:
    - {name: https, port: 9880}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: console
  labels:
    app.kubernetes.io/name: keelmq
    app.kubernetes.io/component: console
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keelmq
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelmq
        app.kubernetes.io/component: console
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
      containers:
        - name: console
          image: keelmq
          args: [console]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: KEELMQ_ALLOWED_HOSTS
              value: console.$(NAMESPACE).svc
            - name: KEELMQ_LISTEN
              value: 0.0.0.0:9880
            - name: KEELMQ_NAMESRV
              value: namesrv-0.namesrv.$(NAMESPACE).svc:9876,namesrv-1.namesrv.$(NAMESPACE).svc:9876
            - name: KEELMQ_TLS_CERT
              value: /etc/keelmq/host.pem
            - name: KEELMQ_TLS_CA
              value: /etc/keelmq/ca.pem
          ports:
            - {name: https, containerPort: 9880}
          startupProbe:
            httpGet: {port: https, path: /, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {port: https, path: /, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: https, path: /, scheme: HTTPS}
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
              - {key: ca.pem, path: ca.pem}
              - {key: host.pem, path: host.pem}
