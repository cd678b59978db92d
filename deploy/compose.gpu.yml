# A GPU for each peer. The host needs NVIDIA's driver and Container Toolkit.
#   PEERS=4 docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
services:
  peer:
    build:
      args:
        COMPUTE: ${CUDA:-cu130}
    environment:
      OWN_GPU: "1"  # Compose gives all replicas the same devices, so each picks one by its number
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
