# @package _global_
# Dissensus as the honest nodes gain links, with the adversary's own links fixed.
# The attack has no FL form, so fl.main runs only the control.
dataset: mnist
adversary: {links: [0, 7]}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: ring,regular,complete
      attack: none,dissensus
      seed: range(3)
