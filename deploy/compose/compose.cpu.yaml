# For a machine with no GPU: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  mixwell:
    environment:
      MIXWELL_DEVICE: cpu
    deploy: !reset null
