"""Attacks. Each forges messages from a `View`, and never asks which setting it is in."""

from common.attacks.adaptive import Adaptive
from common.attacks.base import Attack, ScaledAttack, Scene, View
from common.attacks.dba import DBA
from common.attacks.edge_case import EdgeCase
from common.attacks.history import ROP, PoisonedFL
from common.attacks.neurotoxin import Neurotoxin
from common.attacks.plugin import OFFERED, PluginAttack
from common.attacks.poisoning import Backdoor, LabelFlip
from common.attacks.statistical import (
    ALIE,
    IPM,
    Fang,
    Gaussian,
    Mimic,
    MinMax,
    MinSum,
    NonFinite,
    SignFlip,
)
from common.attacks.steering import Dissensus, Isolation, Noisy, Sandtrap, Spectral, StateOverride
from common.catalog import Catalog, Chosen

__all__ = [
    "ALIE", "ATTACKS", "DBA", "IPM", "ROP", "Adaptive", "Attack", "Backdoor", "Dissensus",
    "EdgeCase", "Fang", "Gaussian", "Isolation", "LabelFlip", "Mimic", "MinMax", "MinSum",
    "Neurotoxin", "Noisy", "NonFinite", "PoisonedFL", "Sandtrap", "ScaledAttack", "Scene",
    "SignFlip", "Spectral", "StateOverride", "View", "build_attack",
]  # fmt: skip


class NoAttack(Attack):
    """The control: the Byzantine nodes are absent."""


ATTACKS = Catalog(
    "attack",
    {
        "none": NoAttack,
        "noisy": Noisy,
        "state_override": StateOverride,
        "sandtrap": Sandtrap,
        "isolation": Isolation,
        "dissensus": Dissensus,
        "spectral": Spectral,
        "sign_flip": SignFlip,
        "gaussian": Gaussian,
        "ipm": IPM,
        "alie": ALIE,
        "min_max": MinMax,
        "min_sum": MinSum,
        "fang": Fang,
        "mimic": Mimic,
        "rop": ROP,
        "poisonedfl": PoisonedFL,
        "label_flip": LabelFlip,
        "backdoor": Backdoor,
        "dba": DBA,
        "edge_case": EdgeCase,
        "neurotoxin": Neurotoxin,
        "non_finite": NonFinite,
        "adaptive": Adaptive,
    },
    supplied=OFFERED,
    takes_plugins=True,
    supplies_first=True,
    file_options=("target", "inputs"),
)


def build_attack(chosen: Chosen, epsilon: float | str | None) -> Attack:
    """A fresh attack from a built-in or a plug-in. It has `epsilon` if it has a strength."""
    attack = chosen.instance(**({} if epsilon is None else {"epsilon": epsilon}))
    return attack if isinstance(attack, Attack) else PluginAttack(attack, epsilon)
