# One server on each GPU node. docs/deployment.md says how to build the image, and what to adjust.
apiVersion: v1
kind: ConfigMap
metadata: {name: kvplug}
data:
  kvplug.toml: |
    server = "ipc:///run/kvplug/cache.sock"
    server_group = 2000
    # An engine starts without the server, and connects when it appears.
    require_server = false
    log_format = "json"

    [[tiers]]
    type = "cpu"
    size = "8GiB"

    [[tiers]]
    type = "disk"
    path = "/var/cache/kvplug"
    size = "200GiB"
    # The kubelet evicts pods, engines too, when less than 10 to 15% of the node's disk is free.
    # This is enough for a disk of up to 1 TiB. Set it to a fifth of yours.
    min_free = "200GiB"

    [[plugins]]
    type = "metrics"
    host = "0.0.0.0"
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: kvplug}
description: The server goes before ordinary pods, and never displaces a running engine.
value: 1000
preemptionPolicy: Never
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kvplug}
spec:
  selector:
    matchLabels: {app: kvplug}
  template:
    metadata:
      labels: {app: kvplug}
    spec:
      priorityClassName: kvplug
      # The server asks for no GPU, so nothing adds this toleration for it.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:  # any one of them
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
              - matchExpressions: [{key: kvplug, operator: In, values: ["true"]}]
      automountServiceAccountToken: false
      # A Service named kvplug would add variables that begin with KVPLUG_, as settings do.
      enableServiceLinks: false
      securityContext:
        # The kubelet makes a hostPath for root. The group is the config's server_group.
        runAsUser: 0
        runAsGroup: 2000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvplug
          image: YOUR_IMAGE
          command: [kvplug, serve]
          env: [{name: KVPLUG_CONFIG, value: /etc/kvplug/kvplug.toml}]
          ports: [{name: metrics, containerPort: 9400}]
          # The memory is the pool, and 2 GiB for the index and the codecs. A CPU limit would delay lookups.
          resources:
            requests: {cpu: "2", memory: 10Gi}
            limits: {memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/kvplug}
            - {name: socket, mountPath: /run/kvplug}
            - {name: chunks, mountPath: /var/cache/kvplug}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: kvplug}}
        - {name: socket, hostPath: {path: /run/kvplug, type: DirectoryOrCreate}}
        # Better a folder on a local NVMe disk that the kubelet does not use.
        - {name: chunks, hostPath: {path: /var/cache/kvplug, type: DirectoryOrCreate}}
        - {name: temporary, emptyDir: {}}
