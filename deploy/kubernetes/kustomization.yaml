# Run ./make-secrets first. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespaces.yaml
  - gate.yaml
  - valkey.yaml
  - network-policies.yaml

images:
  # Where you pushed the image.
  - name: crawlgate
    newName: registry.example/crawlgate
    newTag: 0.1.0

configMapGenerator:
  - name: crawlgate-settings
    namespace: crawlgate
    files: [gate.toml]
    # The gates reload it, so a change need not restart them.
    options: { disableNameSuffixHash: true }
  - name: crawlgate-ca
    namespace: crawlers
    files: [secrets/ca.pem]
    options: { disableNameSuffixHash: true }

secretGenerator:
  - name: crawlgate-ca
    namespace: crawlgate
    type: kubernetes.io/tls
    files: [tls.crt=secrets/ca.pem, tls.key=secrets/ca-key.pem]
  - name: crawlgate
    namespace: crawlgate
    files: [secrets/admin-token, secrets/cluster-url, secrets/crawler-password]
  - name: valkey
    namespace: crawlgate
    files: [password=secrets/valkey-password]
  - name: crawlgate-proxy
    namespace: crawlers
    files: [url=secrets/proxy-url]
    options: { disableNameSuffixHash: true }
