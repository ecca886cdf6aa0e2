"""The settings of one run: every key, its default and its valid range."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from common.errors import InputError, unknown

MAX_NODES = 10_000


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _stages(value: Any) -> Any:
    """`pre=[nnm,clip] pre.tau=2` offers the option to each stage."""
    if isinstance(value, Mapping) and isinstance(names := value.get("name"), list):
        options = {key: option for key, option in value.items() if key != "name"}
        return [options | (name if isinstance(name, dict) else {"name": name}) for name in names]
    return listed(value)


Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Naturals = Annotated[tuple[Natural, ...], BeforeValidator(listed)]
Name = Annotated[str, Field(coerce_numbers_to_str=True)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Value = Annotated[Name, BeforeValidator(lambda it: str(it) if isinstance(it, bool) else it)]
"""As a cell of a table spells it."""
Values = Annotated[tuple[Value, ...], BeforeValidator(listed)]


class Section(BaseModel):
    """A group of keys that refuses any other."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate nested or dotted keys, and say in plain words what is wrong."""
        try:
            return cls.model_validate(assign({}, values))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            keys = [key for key, _ in cls.keys()]  # noqa: SIM118
            path = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise unknown("key", path, keys) from None
            key = next((key for key in keys if f"{path}.".startswith(f"{key}.")), path)
            raise invalid(key, error, depth=key.count(".") + 1) from None

    @classmethod
    def keys(cls) -> Iterator[tuple[str, pydantic.fields.FieldInfo]]:
        """Every dotted key with its declaration."""
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield from ((f"{name}.{key}", inner) for key, inner in field.default.keys())  # noqa: SIM118
            else:
                yield name, field

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some dotted keys changed."""
        return self.parse(assign(self.model_dump(exclude_unset=True), changes))


class Choice(BaseModel):
    """A built-in name, a plug-in (`file.py:name`) or a Python object, with its options."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str | Callable[..., Any]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_shorthands(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and "_target_" in value:  # Hydra's spelling
            options = {key: option for key, option in value.items() if key != "_target_"}
            return options | {"name": value["_target_"]}
        return value if isinstance(value, Mapping | Choice) else {"name": value}

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def without(self, keys: Container[str]) -> Choice:
        return Choice(name=self.name, **{k: v for k, v in self.options.items() if k not in keys})


class Train(Section):
    lr: Positive = 0.01
    """Learning rate."""
    momentum: Fraction = 0.9
    """As in torch.optim.SGD. It stays with its node."""
    batch_size: Count = 32
    """Examples a step, drawn with replacement."""
    local_steps: Count = 1
    """Steps between two exchanges."""
    local_epochs: Count | None = None
    """Shuffled passes over the node's data, in place of local_steps."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """As in torch.optim. For Adam, momentum is beta 1."""
    proximal: NonNegative = 0.0
    """FedProx's mu: the pull back to the round's start."""
    class_weights: Literal["balanced"] | None = None
    """balanced weighs each example's loss inversely to its class's share."""
    weight_decay: NonNegative = 0.0
    """As in torch.optim.SGD."""
    schedule: Literal["constant", "inverse_sqrt", "cosine", "step"] = "constant"
    """How the learning rate falls over the rounds."""
    init_std: Positive | None = None
    """In DL, start each node from its own N(0, init_std^2) weights, not from one shared model."""


class Network(Section):
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the nodes that are active in a round."""
    spell: Count = 1
    """Rounds between two draws of the active nodes: 1 is client sampling, more is churn."""
    loss: Fraction = 0.0
    """The chance that an honest node's message is lost."""
    delay: Annotated[int, Field(ge=0, le=100)] = 0
    """An honest node's message arrives up to this many rounds late."""
    gossip_steps: Count = 1
    """Exchanges after each local update, in DL."""


class Threat(Section):
    count: Natural | None = None
    """Byzantine nodes: 1 unless adversary.nodes names more."""
    fraction: Fraction | None = None
    """Their share of all nodes, to the nearest node, in place of count."""
    nodes: Names | None = None
    """Which nodes are Byzantine, in place of seats."""
    seats: Literal["last", "random", "central"] = "last"
    """Where they sit: central is where most nodes hear them."""
    links: Literal["graph", "all"] | tuple[Name, ...] = "graph"
    """Whom they reach in DL: graph, all, or a list of honest nodes."""
    knowledge: Literal["omniscient", "local"] = "omniscient"
    """Whether they see every update, or only what is sent to them."""
    consistent: bool = False
    """In DL, send every neighbour the message that the FL server would get."""
    start: Natural = 0
    """The round in which they attack."""
    before: Literal["absent", "honest"] = "absent"
    """Until then they are absent, as in the control, or behave honestly."""
    sampled: bool = True
    """Whether network.participation makes them absent too."""
    server: bool = False
    """In FL the server is the adversary, and may send each client its own model."""
    claimed_examples: Count | None = None
    """The data size that they claim to Flower's own strategies."""


class Eval(Section):
    every: Count | None = None
    """Rounds between evaluations: a tenth of the run unless set."""
    samples: Count = 500
    """Size of the fixed sample used before the last round."""
    split: Literal["test", "validation"] = "test"
    """The held-out data to score on."""


class Config(Section):
    seed: Natural = 0
    """Fixes the initial model, partition, minibatches, dropout, noise and random graphs."""
    rounds: Count = 300
    """Exchanges of models."""
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] | tuple[Name, ...] = 9
    """How many, Byzantine ones included, or their names. Sites or a graph file set it."""
    dataset: Choice = Choice(name="mnist5k")
    partition: Choice = Choice(name="by_class")
    model: Choice = Choice(name="cnn")
    objective: Literal["classification", "regression"] = "classification"
    """A regression predicts the label as a number, by least squares."""
    metric: Literal["accuracy", "balanced_accuracy", "auc", "recall", "f1", "r2"] | None = None
    """What studies compare and rank by: accuracy unless set, and r2 for a regression."""
    train: Train = Train()
    topology: Choice = Choice(name="complete")
    mixing: Literal["uniform", "metropolis", "size", "file"] | None = None
    """Weights of a receiver's inputs: uniform unless the graph file has its own."""
    network: Network = Network()
    channel: Annotated[tuple[Choice, ...], BeforeValidator(_stages)] = ()
    algorithm: Literal["plain", "gradient_tracking"] = "plain"
    """Gradient tracking is SCAFFOLD in FL."""
    aggregator: Choice = Choice(name="mean")
    pre: Annotated[tuple[Choice, ...], BeforeValidator(_stages)] = ()
    strategy: Choice = Choice(name="shared")
    runtime: Literal["local", "ray"] = "local"
    """Where Flower's clients run."""
    attack: Choice = Choice(name="none")
    epsilon: Finite | Literal["search"] | None = None
    """The attack's strength, or search for the most harmful each round."""
    adversary: Threat = Threat()
    eval: Eval = Eval()
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the forward and backward pass. Models and messages are always fp32."""
    out: Annotated[Name, BeforeValidator(str)] = "outputs"
    """The result store."""
    save_models: bool = False
    """Store each honest node's final model as safetensors."""
    checkpoint_seconds: NonNegative = 60.0
    """Time between checkpoints."""

    @property
    def judged_by(self) -> str:
        """The metric in use."""
        return self.metric or ("r2" if self.objective == "regression" else "accuracy")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_default_choices(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Options alone keep the default choice."""
        fitting, values = fitting_choices(values), dict(values)
        for key, field in cls.model_fields.items():
            given = values.get(key, {} if key in fitting else None)
            if isinstance(field.default, Choice) and isinstance(given, Mapping):
                values[key] = {"name": fitting.get(key, field.default.name), **given}
        return values


def fitting_choices(values: Mapping[str, Any]) -> dict[str, str]:
    """The defaults that depend on other settings."""
    dataset, choices = values.get("dataset"), {}
    if (dataset.get("name") if isinstance(dataset, Mapping) else dataset) == "table":
        choices["model"] = "mlp"
    if values.get("objective") == "regression":
        choices["partition"] = "iid"
    return choices


def assign(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Set dotted keys in nested dictionaries. Naming a choice anew drops its old options."""
    result = dict(values)
    for key, value in sorted(changes.items(), key=lambda change: change[0].count(".")):
        head, _, rest = key.partition(".")
        old = result.get(head, {})
        section = old if isinstance(old, Mapping) else {"name": old}
        if rest:
            value = assign(section, {rest: value})
        elif isinstance(value, Mapping) and "name" not in value:
            value = assign(section, value)
        result[head] = value
    return result


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dictionaries as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def as_typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Under the keys of the command line, where a choice goes without its `.name`."""
    return {key.removesuffix(".name"): value for key, value in flatten(values).items()}


def invalid(key: str, error: pydantic.ValidationError, depth: int = 0) -> InputError:
    """One sentence from pydantic's complaints about the alternatives that one key allows."""
    first = error.errors()[0]
    wants = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ").replace("a valid tuple", "a list")
        for problem in error.errors()
        if problem["loc"][:depth] == first["loc"][:depth]
    )
    return InputError(f"{key}={first['input']} is not valid. Expected: {', or '.join(wants)}.")
