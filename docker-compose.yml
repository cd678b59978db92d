# `docker compose up` trains a swarm on this machine; watch it at http://localhost:7655. See docs/deploy.md.
name: swarm

x-confined: &confined
  init: true  # as process 1, a peer that is still loading PyTorch would ignore SIGTERM
  restart: on-failure:5
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  peer:
    <<: *confined
    build: {context: ., dockerfile: deploy/Dockerfile, target: peer}
    entrypoint: [python, /opt/peer/replica.py]
    # What follows `peer run`. Padded steps stand in for a larger model: 6,000 of them take five minutes.
    command: [digits, --step-time, 50ms]
    deploy:
      replicas: ${PEERS:-3}
    environment:
      SHARDS: ${PEERS:-3}
      PEER_STEPS: ${STEPS:-6000}
      PEER_PEERS: peer  # this name stands for every replica
      PEER_HTTP: 0.0.0.0:7655
      PEER_CHECKPOINT_EVERY: 10s
    ports: ["127.0.0.1::7655"]  # each peer's own dashboard, on a free port: see `docker compose ps`
    volumes:
      - secret:/home/peer/.config/peer
      - state:/state
    stop_grace_period: 1m  # for a large model's checkpoint

  # One fixed address for the dashboard of whichever peer is alive. It has no secret and no part in the run.
  dashboard:
    <<: *confined
    build: {context: ., dockerfile: deploy/Dockerfile, target: forwarder}
    command: [peer, "7655", "http://localhost:${DASHBOARD_PORT:-7655}"]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-7655}:7655"]

volumes:
  secret:  # made by the first peer to start
  state:  # a folder for each replica
