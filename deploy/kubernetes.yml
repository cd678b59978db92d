# Three peers, each with a volume of its own. Set the image, apply, then fill the Secret: see docs/deploy.md.
apiVersion: v1
kind: Secret
metadata:
  name: swarm  # empty on purpose; the pods wait until it has the key `secret`
---
apiVersion: v1
kind: Service
metadata:
  name: swarm
spec:
  clusterIP: None  # the name stands for every pod
  publishNotReadyAddresses: true  # a pod gets ready by meeting the others
  selector: {app: swarm}
  ports:
    - {name: grpc, port: 7654}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: swarm
spec:
  serviceName: swarm
  replicas: 3
  podManagementPolicy: Parallel  # a new run waits for all of its shards
  selector:
    matchLabels: {app: swarm}
  template:
    metadata:
      labels: {app: swarm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # as process 1, a peer that is still loading PyTorch would ignore SIGTERM
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: peer
          image: registry.example.org/gossip-peer:0.1.0
          command: [python, /opt/peer/replica.py]
          args: [digits, --step-time, 50ms]  # what follows `peer run`
          env:
            - {name: SHARDS, value: "3"}
            - name: REPLICA_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: PEER_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: PEER_STEPS, value: "6000"}
            - {name: PEER_PEERS, value: swarm}
            - {name: PEER_MDNS, value: "false"}
            - {name: PEER_SECRET_FILE, value: /etc/peer/secret}
            - {name: PEER_HTTP, value: "7655"}  # on loopback, for `kubectl port-forward`
          ports:
            - {name: grpc, containerPort: 7654}
          # Commands, because Kubernetes's own gRPC probes cannot speak TLS.
          startupProbe:
            exec: {command: [peer, health]}
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: {command: [peer, health]}
            timeoutSeconds: 10
            periodSeconds: 30
          readinessProbe:
            exec: {command: [peer, health, --training]}
            timeoutSeconds: 10
            periodSeconds: 15
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            # limits: {nvidia.com/gpu: 1}  # with an image built for CUDA
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: secret, mountPath: /etc/peer, readOnly: true}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /home/peer/.cache, subPath: cache}
      volumes:
        - name: secret
          secret:
            secretName: swarm
            defaultMode: 288  # 0440
            items: [{key: secret, path: secret}]
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
