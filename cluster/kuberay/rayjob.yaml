# Needs the image of ../Dockerfile in your registry, and two secrets: see docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-convert
spec:
  entrypoint: dist-convert convert --json
  # Each retry is a new cluster, which resumes from the journal in the output.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  runtimeEnvYAML: |
    env_vars:
      DIST_CONVERT_JOB: >-
        {"source": "s3://models/DeepSeek-V3", "output": "s3://models/DeepSeek-V3-W4A16",
         "to": "compressed-tensors", "quantization": "W4A16", "workers": 64}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: dist-convert-ray-token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The driver runs here, and no actor.
        object-store-memory: "1000000000"
      template:
        spec:
          containers:
            - name: head
              image: dist-convert:latest
              envFrom:
                - secretRef: {name: dist-convert-storage}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers  # These may be spot machines.
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams:
          num-cpus: "8"
          object-store-memory: "500000000"
        template:
          spec:
            containers:
              - name: worker
                image: dist-convert:latest
                envFrom:
                  - secretRef: {name: dist-convert-storage}
                resources:
                  requests: {cpu: "8", memory: 10Gi}
                  limits: {memory: 10Gi}
