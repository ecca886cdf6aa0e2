"""Aggregation rules. Each serves FL, DL and a plain tensor: `Krum(f=1)(updates)`."""

from common.aggregators.base import Aggregator, Mean
from common.aggregators.check import check_aggregator
from common.aggregators.clipping import GTS, Balance, CenteredClipping, CSPlus, SCClip
from common.aggregators.clustering import FLAME, SignGuard
from common.aggregators.coordinatewise import Bridge, Meamed, Median, TrimmedMean
from common.aggregators.dnc import DnC
from common.aggregators.foolsgold import FoolsGold
from common.aggregators.monna import MoNNA
from common.aggregators.plugin import OFFERED, PluginAggregator, as_rule
from common.aggregators.pre import ARC, NNM, Bucketing, Clip, PreAggregator
from common.aggregators.reweighting import CAF, GeometricMedian
from common.aggregators.rlr import RLR
from common.aggregators.selection import CGE, IOS, MDA, SMEA, Bulyan, Krum, MultiKrum
from common.aggregators.trusted import UBAR, FLTrust, Zeno
from common.catalog import Catalog, Chosen

__all__ = [
    "AGGREGATORS", "ARC", "CAF", "CGE", "FLAME", "GTS", "IOS", "MDA", "NNM", "PRE_AGGREGATORS",
    "RLR", "SMEA", "UBAR", "Aggregator", "Balance", "Bridge", "Bucketing", "Bulyan", "CSPlus",
    "CenteredClipping", "Clip", "DnC", "FLTrust", "FoolsGold", "GeometricMedian", "Krum", "Meamed",
    "Mean", "Median", "MoNNA", "MultiKrum", "PluginAggregator", "PreAggregator", "SCClip",
    "SignGuard", "TrimmedMean", "Zeno", "as_rule", "build_aggregator", "check_aggregator",
]  # fmt: skip

AGGREGATORS = Catalog(
    "aggregator",
    {
        "mean": Mean,
        "scclip": SCClip,
        "cs_plus": CSPlus,
        "gts": GTS,
        "ios": IOS,
        "median": Median,
        "trimmed_mean": TrimmedMean,
        "bridge": Bridge,
        "meamed": Meamed,
        "krum": Krum,
        "multi_krum": MultiKrum,
        "bulyan": Bulyan,
        "geometric_median": GeometricMedian,
        "centered_clipping": CenteredClipping,
        "cge": CGE,
        "caf": CAF,
        "mda": MDA,
        "smea": SMEA,
        "balance": Balance,
        "ubar": UBAR,
        "zeno": Zeno,
        "fltrust": FLTrust,
        "monna": MoNNA,
        "dnc": DnC,
        "signguard": SignGuard,
        "flame": FLAME,
        "foolsgold": FoolsGold,
        "rlr": RLR,
    },
    supplied=OFFERED | {"f"},
    shared=("f",),
    takes_plugins=True,
    supplies_first=True,
)

PRE_AGGREGATORS = Catalog(
    "pre", {"nnm": NNM, "bucketing": Bucketing, "clip": Clip, "arc": ARC}, supplied=frozenset({"f"})
)


def build_aggregator(chosen: Chosen, f: int | str) -> Aggregator:
    """A fresh rule, with no state, from a built-in or a plug-in."""
    return as_rule(chosen.instance(f=f))
