# One Rankwise job as an indexed Job. docs/clusters.md says how far it has been tried.
#
#   kubectl create secret generic rankwise --from-file=token=<(openssl rand -hex 32)
#   kubectl apply -f config/kubernetes/job.yaml
apiVersion: v1
kind: Service
metadata:
  name: rankwise
spec:
  clusterIP: None                  # gives each pod a name, here rankwise-0.rankwise
  publishNotReadyAddresses: true
  selector: {job-name: rankwise}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rankwise
spec:
  completionMode: Indexed
  completions: 2                   # all three numbers must be equal
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: rankwise
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # above RANKWISE_SHUTDOWN_GRACE, plus any `preemption_grace`
      volumes:
        # A container's own /dev/shm has 64 MiB, which is too little for NCCL and for PyTorch's data loaders.
        - {name: shm, emptyDir: {medium: Memory}}
      containers:
        - name: node
          image: my-program:latest # its entry point is your program
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          env:
            - {name: RANKWISE_NNODES, value: "2"}
            - {name: RANKWISE_HEAD, value: "rankwise-0.rankwise:7600"}
            - {name: RANKWISE_PLACEMENT_TIMEOUT, value: 10min}
            - {name: RANKWISE_SHUTDOWN_GRACE, value: 110s} # to save in, within the pod's grace
            - name: RANKWISE_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - name: RANKWISE_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwise, key: token}
