# Fifty agents on three rented servers. Put in your own addresses (these are reserved for documentation), then:
#
#   swarmctl doctor -i inventory/hetzner.yaml
#   swarmctl up -i inventory/hetzner.yaml
name: rinet

servers:
  fsn-1: root@203.0.113.11      # or an alias from ~/.ssh/config
  fsn-2: root@203.0.113.12
  # A user with sudo, on another port. `endpoint` is where the other servers reach its WireGuard.
  fsn-3: {ssh: "deploy@203.0.113.13:2222", endpoint: 203.0.113.13}

# Let this UDP port through between the servers, in Hetzner's firewall too.
mesh: {network: 10.77.0.0/24, port: 51820}

agents:
  count: 50
  replicas: per-agent
  # To have swarmctl run your agents as well as their replicas:
  # command: [python3, worker.py]
  # source: ./agent
  # env_file: .env

quorum: {write: 3, read: 1, timeout: 500ms}

backups: {every: 1d, keep: 7}   # on each server; `swarmctl backups fetch` brings one here

rollups:
  - {log: "events/*", every: 1m, window: 1h, by: [model], measure: [tokens], keep: 7d}
