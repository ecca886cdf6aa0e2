# @package _global_
# The bytes of one round as the network grows: see bytes_total and bytes_busiest.
dataset: mnist
rounds: 1
adversary: {count: 0}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: complete,torus
      nodes: 9,16,25
      seed: range(3)
