# @package _global_
# State-override against SCClip, with a fixed and with the ideal clipping radius.
dataset: mnist
aggregator: scclip
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: torus,dumbbell
      aggregator.tau: 1.0,ideal
      attack: none,state_override
      seed: range(3)
