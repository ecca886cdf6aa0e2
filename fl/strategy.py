"""Any of the shared aggregators as a Flower strategy."""

import logging
import math
import numbers
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from torch import Tensor

from common.aggregators import Aggregator, Median, PluginAggregator, PreAggregator
from common.aggregators.defence import Defence
from common.aggregators.inbox import NO_SENDERS, Inbox
from common.network.node_memory import NodeMemory
from common.streams import stream
from fl.client_metrics import ClientMetrics
from fl.global_model import Arrays, GlobalModel, record_of

_log = logging.getLogger("flwr")  # the one that `flwr run --stream` shows

_MOST_CLIENTS = 10_000  # where the search for a rule's minimum gives up
_FLOWER_TIMEOUT = 3600  # seconds


class RobustStrategy(FedAvg):
    """FedAvg with the average replaced: `RobustStrategy(Krum(f=1))`.

    Clients weigh the same, whatever size they claim. `loss` scores a model on the server's root
    set, for Zeno and UBAR; `train_on_root` trains one on it, for FLTrust. `seed` fixes the sampled
    clients and the rule's random draws, which otherwise nobody can foresee.
    Other keywords go to FedAvg.
    """

    def __init__(
        self,
        aggregator: Aggregator | Callable[..., Any],
        pre: Sequence[PreAggregator] = (),
        *,
        f: int | None = None,
        loss: Callable[[ArrayRecord], float] | None = None,
        train_on_root: Callable[[ArrayRecord], ArrayRecord] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        rule = aggregator if isinstance(aggregator, Aggregator) else PluginAggregator(aggregator)
        if rule.oracle:
            raise ValueError(
                f"This {type(rule).__name__} must be told who is Byzantine, which no real server "
                "knows. Choose another rule or setting: for SCClip, tau='adaptive' or a number."
            )
        if rule.reads_data and not (train_on_root if rule.trains_root else loss):
            raise ValueError(f"This rule needs {'train_on_root' if rule.trains_root else 'loss'}=.")
        self._defence = Defence(rule, pre)
        self._f = _agreed_f(self._defence, f)
        self._loss, self._train_on_root = loss, train_on_root
        self._seed = secrets.randbits(63) if seed is None else seed
        self._global = GlobalModel(ArrayRecord())
        self._rounds: Any = math.inf
        self._timeout: float | None = _FLOWER_TIMEOUT
        self._has_waited, self._memory = False, NodeMemory()

        self._minimum = _fewest_inputs(self._defence, self._f)
        if rule.reads_senders and self._defence.merges(_MOST_CLIENTS):
            raise ValueError(NO_SENDERS)
        self.min_available_nodes = max(self.min_available_nodes, self._minimum)
        if self.fraction_train:
            self.min_train_nodes = max(self.min_train_nodes, self._minimum)
        if self.fraction_evaluate:
            self.min_evaluate_nodes = max(self.min_evaluate_nodes, self._minimum, 2 * self._f + 1)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = _FLOWER_TIMEOUT,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        self._rounds, self._timeout, self._has_waited = num_rounds, timeout, False
        return super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_train:
            return []
        self._global = GlobalModel(arrays)
        nodes = self._connected(grid, self.min_train_nodes)
        count = max(int(len(nodes) * self.fraction_train), self.min_train_nodes)
        if count > self._minimum and (excess := self._defence.shortfall(count, self._f)):
            _log.warning("Sampling fewer than %d nodes: %s.", count, excess)  # MDA has a maximum
            while self._defence.shortfall(count, self._f):
                count -= 1
        return self._messages(MessageType.TRAIN, server_round, arrays, config, nodes, count)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_evaluate:
            return []
        nodes = self._connected(grid, self.min_evaluate_nodes)
        count = max(int(len(nodes) * self.fraction_evaluate), self.min_evaluate_nodes)
        return self._messages(MessageType.EVALUATE, server_round, arrays, config, nodes, count)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self.fraction_train:
            return None, None
        contents = self._contents(replies)
        models: dict[int, Arrays] = {}
        for sender, content in contents.items():
            try:
                models[sender] = self._global.read(content, self.arrayrecord_key)
            except ValueError as error:
                _log.warning("The reply of node %d is malformed: %s.", sender, error)

        # Malformed replies are left out, unless the rule needs them as its Byzantine inputs.
        malformed = [sender for sender in contents if sender not in models]
        lacking = max(0, self._minimum - len(models))
        if not models or lacking > min(len(malformed), max(self._f, 1)):
            _log.warning(
                "Round %d keeps the model: %d usable replies are too few, the rule needs %d.",
                server_round,
                len(models),
                self._minimum,
            )
            return self._global.record, None  # with None, Flower's result could hold no model

        arrays = self._next_model(server_round, models, stand_ins=malformed[:lacking])
        reported = [contents[sender] if sender in models else RecordDict() for sender in contents]
        return arrays, self._metrics(server_round, reported, self.train_metrics_aggr_fn)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self.fraction_evaluate:
            return None
        contents = list(self._contents(replies).values())
        return self._metrics(server_round, contents, self.evaluate_metrics_aggr_fn)

    def _combine(
        self, round: int, start: Tensor, updates: Tensor, senders: Sequence[int]
    ) -> Tensor:
        """The next global model, from the last one, `[1, d]`, and the senders' `[n, d]`."""
        inbox = Inbox.single(
            updates,
            start[0],
            start[0],
            senders=senders,
            memory=self._memory,
            f=self._f,
            seed=self._seed,
            round=round,
            rounds=self._rounds,
            losses=self._loss and self._losses,
            root_update=self._root_update(),
        )
        return self._defence.apply(inbox, torch.zeros_like(inbox.weights))[0][0]

    def _connected(self, grid: Grid, wanted: int) -> list[int]:
        """Waits for nodes only at the start. FedAvg would wait for ever for one that has died."""
        nodes = sorted(grid.get_node_ids())
        if self._has_waited:
            return nodes
        wanted = max(wanted, self.min_available_nodes)
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        while len(nodes) < wanted:
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Only {len(nodes)} of {wanted} nodes connected in {self._timeout} s. "
                    "Connect more, or lower f or the min_*_nodes options."
                )
            _log.info("Waiting for nodes: %d of %d are connected.", len(nodes), wanted)
            time.sleep(min(1, max(0, deadline - time.monotonic())))
            nodes = sorted(grid.get_node_ids())
        self._has_waited = True
        return nodes

    def _messages(
        self,
        kind: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        nodes: list[int],
        count: int,
    ) -> list[Message]:
        """To `count` of the nodes, or to all if there are no more."""
        sampled = nodes
        if count < len(nodes):
            order = stream(self._seed, kind, server_round).permutation(len(nodes))
            sampled = [nodes[i] for i in order[:count]]
        _log.info("configure_%s: Sampled %d nodes (out of %d)", kind, len(sampled), len(nodes))
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, kind) for node in sampled]

    def _contents(self, replies: Iterable[Message]) -> dict[int, RecordDict]:
        """Each sender's first reply that is not an error."""
        contents: dict[int, RecordDict] = {}
        for reply in replies:
            if reply.has_content():
                contents.setdefault(reply.metadata.src_node_id, reply.content)
            elif reply.has_error():
                _log.warning(
                    "Error reply from node %d: %.500r",
                    reply.metadata.src_node_id,
                    reply.error.reason,
                )
        _log.info("Received replies from %d nodes", len(contents))
        return dict(sorted(contents.items()))  # arrival order would change the float sums

    def _next_model(
        self, server_round: int, models: dict[int, Arrays], stand_ins: list[int]
    ) -> ArrayRecord:
        offered, start = list(models.values()), self._global.flatten([self._global.arrays])
        if not self._global.width:
            return self._global.updated(start[0], offered)
        updates = self._global.flatten(offered)
        if stand_ins:
            # A Byzantine input may be anything, so take a harmless one. NaN would spoil a mean,
            # and Krum would choose the unchanged model in every round.
            updates = torch.cat([updates, Median()(updates).expand(len(stand_ins), -1)])
        row = self._combine(server_round - 1, start, updates, [*models, *stand_ins])
        return self._global.updated(row, offered)

    def _metrics(
        self,
        server_round: int,
        contents: list[RecordDict],
        aggregate: Callable[[list[RecordDict], str], MetricRecord],
    ) -> MetricRecord | None:
        if len(contents) <= 2 * self._f:
            _log.warning(
                "Round %d reports no metrics: %d replies are too few to outvote f = %d.",
                server_round,
                len(contents),
                self._f,
            )
            return None
        metrics = ClientMetrics(contents, self._f, self.weighted_by_key)
        if not metrics:
            return None
        if aggregate is aggregate_metricrecords:  # FedAvg's default
            return metrics.means()
        try:
            return aggregate(metrics.records(), self.weighted_by_key)
        except Exception:  # a client can still choose a value that it fails on, such as a zero
            _log.warning("Round %d could not aggregate its metrics.", server_round, exc_info=True)
            return None

    def _root_update(self) -> Tensor | None:
        if self._train_on_root is None:
            return None
        trained = self._train_on_root(record_of(self._global.arrays))
        return self._global.flatten([self._global.read_record(trained)])

    def _losses(self, ids: Sequence[int], models: Tensor) -> Tensor:
        return torch.tensor([[self._loss_of(model) for model in models[0]]], dtype=torch.float64)

    def _loss_of(self, model: Tensor) -> float:
        assert self._loss is not None
        try:
            loss = float(self._loss(record_of(self._global.unflatten(model))))
        except Exception:  # many losses refuse NaN
            self._loss(record_of(self._global.arrays))  # raises if the fault is not the client's
            return math.inf
        return loss if math.isfinite(loss) else math.inf


def _agreed_f(defence: Defence, f: int | None) -> int:
    given = {f, *(stage.f for stage in defence.stages)} - {None}
    if not given and not defence.uses_f:
        return 0
    agreed = given.pop() if len(given) == 1 else None
    if not isinstance(agreed, numbers.Integral) or int(agreed) < 0:
        raise ValueError("Give one whole number f, the count of Byzantine clients to tolerate.")
    return int(agreed)


def _fewest_inputs(defence: Defence, f: int) -> int:
    """A rule that does not use f, such as the median, still needs an honest majority."""
    for n in range(1, _MOST_CLIENTS):
        inputs = n
        for stage in defence.pre:
            inputs = stage.outputs(inputs)
        if not defence.shortfall(n, f) and (defence.rule.uses_f or inputs > 2 * f):
            return n
    raise ValueError(f"No number of clients suits this rule with f = {f}. Lower f.")
