# A LeaderWorkerSet: two pods of four GPUs serve as one replica.
nodes: 2
gpus: 4
secrets:
  cluster: {name: paceline}
# An update needs no spare GPUs, but takes a replica out of service.
rollout: {maxSurge: 0, maxUnavailable: 1}
