# Two servers behind one Service, without Ray. docs/replicas.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fp8-server
spec:
  replicas: 2
  progressDeadlineSeconds: 2400  # Above what the startup probe allows.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # An update needs no spare GPU.
  selector:
    matchLabels: {app: fp8-server}
  template:
    metadata:
      labels: {app: fp8-server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # The pause before SIGTERM, the drain, and time for the engine to exit.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false  # Their variables would begin with FP8_SERVER_, as the server's own do.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: registry.example.com/fp8-server:0.1.0  # Where you pushed your build.
          args:
            - --model-id=HuggingFaceTB/SmolLM2-135M-Instruct
            - --quantize=fp8
            - --device=cuda  # A pod that cannot reach its GPU fails, and does not serve from the CPU.
            - --num-shard=1
            - --port=8080
            - --graceful-termination-timeout=90
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: fp8-server, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 8Gi}  # A core for HTTP, and one for each rank.
            limits: {nvidia.com/gpu: 1}  # As many as --num-shard.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
          startupProbe:  # The port is shut until the model is ready. A first download has 30 minutes.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # SIGTERM shuts the port at once, so the Service has to drop the pod first.
              exec: {command: [sleep, "10"]}
      volumes:
        - name: cache  # Models and compiled kernels. A ReadWriteMany claim would share them among pods.
          emptyDir: {}
        - name: shared-memory  # For NCCL between ranks. A container's own is 64 MB.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fp8-server
spec:
  selector: {app: fp8-server}
  ports:
    - {name: http, port: 80, targetPort: http}
