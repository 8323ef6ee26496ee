apiVersion: v1
kind: Namespace
metadata:
  name: crawlgate
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: crawlers
  labels:
    # This forbids hostNetwork, which would get round the NetworkPolicy.
    pod-security.kubernetes.io/enforce: baseline
