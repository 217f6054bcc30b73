# A Ray cluster for Callboard, for the KubeRay operator. docs/cluster.md has the steps.
# It needs the image of deploy/Dockerfile, and a Secret named callboard with three keys:
# RAY_AUTH_TOKEN, OPENAI_API_KEY and PGPASSWORD.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: callboard
spec:
  rayVersion: "2.61.0"
  # Workers are added for replicas whose Placement finds no room, and removed once they are idle.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 120
    # KubeRay gives a worker's init container its `env`, but not its `envFrom`. So the token is named here.
    env: &token
      - &auth_mode { name: RAY_AUTH_MODE, value: token }
      - &auth_token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: { name: callboard, key: RAY_AUTH_TOKEN }
  headGroupSpec:
    rayStartParams:
      # With no CPU on offer, the head holds each team's actor manager, and agents go to the workers.
      num-cpus: "0"
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            image: &image callboard:latest
            imagePullPolicy: IfNotPresent
            envFrom: &secrets
              - secretRef:
                  name: callboard
            env:
              - *auth_mode
              - *auth_token
              # Ray's defaults take a minute to give up a node that has gone silent. These take about 20 s.
              - { name: RAY_health_check_period_ms, value: "1000" }
              - { name: RAY_health_check_timeout_ms, value: "5000" }
              - { name: RAY_health_check_failure_threshold, value: "3" }
            resources:
              requests: { cpu: "1", memory: 2Gi }
              limits: { cpu: "1", memory: 2Gi }
  workerGroupSpecs:
    - groupName: agents
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: { ray.io/cluster: callboard, ray.io/group: agents }
          containers:
            - name: worker
              image: *image
              imagePullPolicy: IfNotPresent
              envFrom: *secrets
              env: *token
              resources:
                requests: { cpu: "2", memory: 4Gi }
                limits: { cpu: "2", memory: 4Gi }
