# One pod with a rank on each of two GPUs. Cores and memory follow `gpus`.
gpus: 2
# An update needs no spare GPUs, but takes a replica out of service.
rollout: {maxSurge: 0, maxUnavailable: 1}
