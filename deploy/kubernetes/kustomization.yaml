# The whole cluster. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: keelmq
resources:
  - base
  - gateway
  - console
