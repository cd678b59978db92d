# Faults, with no access to the Docker socket.
#   docker compose -f docker-compose.yml -f deploy/compose.chaos.yml up               peers die and return
#   docker compose -f docker-compose.yml -f deploy/compose.chaos.yml run --rm chaos   a scenario and a verdict
services:
  peer:
    # Each life ends in SIGKILL, after a random number of seconds in this range.
    entrypoint:
      - sh
      - -c
      - exec timeout --foreground -s KILL "$$(shuf -n 1 -i ${LIFETIME:-30-90})" python /opt/peer/replica.py "$$@"
      - replica
    restart: on-failure

  chaos:
    profiles: [chaos]
    build: {context: ., dockerfile: deploy/Dockerfile, target: peer}
    entrypoint: [peer, chaos]
    init: true
    network_mode: none  # its swarm lives on loopback
    healthcheck: {disable: true}
