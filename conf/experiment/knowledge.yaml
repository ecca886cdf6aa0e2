# @package _global_
# State-override by an adversary that sees every update, or only what is sent to it.
dataset: mnist
attack: state_override
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: complete,torus
      adversary.knowledge: omniscient,local
      seed: range(3)
