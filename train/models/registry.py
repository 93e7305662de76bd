"""Finds an architecture by its name, checks its settings, and builds it."""

import inspect
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import keras

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.train.data.fields import Fields
from ctrmill.train.devices.towers import tensor_float_32
from ctrmill.train.layers import naming, stock
from ctrmill.train.layers.dense import FieldDense
from ctrmill.train.models import checks, plugins, probe
from ctrmill.train.models.auto import Auto
from ctrmill.train.models.base import BaseModel
from ctrmill.train.models.click import Model
from ctrmill.train.models.covisit import CovisitSettings
from ctrmill.train.models.dcnv2 import DcnV2
from ctrmill.train.models.deepfm import DeepFm
from ctrmill.train.models.din import Din
from ctrmill.train.models.dlrm import Dlrm
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.models.finalmlp import FinalMlp
from ctrmill.train.models.linear import FactorisationMachine, LogisticRegression
from ctrmill.train.models.mmoe import Mmoe
from ctrmill.train.models.ple import Ple
from ctrmill.train.models.sasrec import SasRec
from ctrmill.train.models.settings import ClickSettings
from ctrmill.train.models.shared_bottom import SharedBottom
from ctrmill.train.models.two_tower import TwoTower
from ctrmill.train.models.wide_deep import WideDeep
from ctrmill.train.models.word2vec import Word2Vec
from ctrmill.train.settings import COVISIT, Settings

MAX_DENSE_WEIGHTS = 250_000_000

M = TypeVar("M", bound=type[Model])

BUILT_IN: dict[str, type[BaseModel]] = {
    "auto": Auto,
    "dcnv2": DcnV2,
    "deepfm": DeepFm,
    "din": Din,
    "dlrm": Dlrm,
    "esmm": Esmm,
    "finalmlp": FinalMlp,
    "fm": FactorisationMachine,
    "lr": LogisticRegression,
    "mmoe": Mmoe,
    "ple": Ple,
    "sasrec": SasRec,
    "shared-bottom": SharedBottom,
    "two-tower": TwoTower,
    "wide-deep": WideDeep,
    "word2vec": Word2Vec,
}
ARCHITECTURES = dict(BUILT_IN)
_checked: set[object] = set()  # users' models, with their settings and fields, that need no check again


def register(name: str) -> Callable[[M], M]:
    """A class decorator that makes a subclass of `Model` the architecture `name`, for `fit --model` and for runs."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII)):
        raise UsageError(f'Write @register("name"), with a name of letters, digits, - and _, not {name!r}.')
    if name in BUILT_IN or name in documents.presets("train.models"):
        raise UsageError(f"'{name}' is one of ctrmill's own models. Register yours under another name.")

    def add(kind: M) -> M:
        if not (isinstance(kind, type) and issubclass(kind, Model) and issubclass(kind.SETTINGS, ClickSettings)):
            raise UsageError(f"'{name}' must be a subclass of `Model`, and its SETTINGS one of `ModelSettings`.")
        if inspect.get_annotations(kind.SETTINGS) and "__dataclass_fields__" not in vars(kind.SETTINGS):
            raise UsageError(f"Put @dataclass(frozen=True, kw_only=True) above {kind.SETTINGS.__name__}.")
        if name in ARCHITECTURES and (other := ARCHITECTURES[name].__qualname__) != kind.__qualname__:
            raise UsageError(f"{other} and {kind.__qualname__} are both registered as '{name}'. Rename one.")
        ARCHITECTURES[name] = kind
        return kind

    return add


def plugin_of(name: str) -> str | None:
    """The file that defines a user's architecture."""
    return None if name in BUILT_IN else plugins.file_of(ARCHITECTURES[name])


def known_settings(models: Mapping[str, type[BaseModel]]) -> dict[str, type[Settings]]:
    """The class of each model's settings; and of covisit's, which is no Keras model."""
    return {name: kind.SETTINGS for name, kind in models.items()} | {COVISIT: CovisitSettings}


def check_settings(*layers: Mapping[str, Any], source: str = "The model's settings") -> Settings:
    """Merge mappings of settings, the later over the earlier, and check them. Raises `UsageError`."""
    name = next((values["architecture"] for values in reversed(layers) if "architecture" in values), None)
    known = known_settings(ARCHITECTURES)
    if not isinstance(name, str) or name not in known:
        raise UsageError(
            f"{source}: 'architecture' must be one of {', '.join(known)}, not {name!r}. "
            "For a model of your own, give its file with --plugin."
        )
    merged = {key: value for values in layers for key, value in values.items()}
    return documents.check(known[name], merged, source)


@contextmanager
def _building(seed: int) -> Iterator[None]:
    """Seed Python's generator, which Keras seeds initialisers from, and keep Keras from rewriting errors."""
    state, filtered = random.getstate(), keras.config.is_traceback_filtering_enabled()
    random.seed(seed)
    keras.config.disable_traceback_filtering()
    try:
        yield
    finally:
        random.setstate(state)
        if filtered:
            keras.config.enable_traceback_filtering()


def _require_size(model: BaseModel) -> None:
    """Refuse a model with too many weights outside its tables, before building it allocates them."""
    unbuilt = sum(layer.size for _, layer in naming.layers(model) if isinstance(layer, FieldDense))
    if unbuilt + sum(math.prod(weight.shape) for weight in model.weights) > MAX_DENSE_WEIGHTS:
        raise UsageError(
            f"The model has over {MAX_DENSE_WEIGHTS:,} weights outside its tables, which is the limit. "
            "Lower `hidden_units` or `embedding_dim`."
        )


def _adapt(model: BaseModel) -> None:
    for _, layer in naming.layers(model):
        stock.adapt(layer)


def _construct(kind: type[BaseModel], settings: Settings, fields: Fields) -> BaseModel:
    with _building(settings.seed):
        model = kind(settings, fields)
        if isinstance(model, Model):
            if kind.build is not BaseModel.build:
                model.build(None)
            if settings.architecture not in BUILT_IN:
                checks.require_interface(model)
            _require_size(model)
            checks.require_tasks(model)
            _adapt(model)
            checks.require_logits(model, probe.build_layers(model))
        _adapt(model)  # building a click model has made more layers
    return model


def build(settings: Settings, fields: Fields) -> BaseModel:
    """Build the model with its starting weights, on the current device. Its tables are described, not allocated."""
    kind = ARCHITECTURES[settings.architecture]
    if settings.architecture in BUILT_IN:
        return _construct(kind, settings, fields)
    with plugins.blamed(plugins.file_of(kind)):
        model, key = _construct(kind, settings, fields), (kind, repr((settings, fields)))
        if key not in _checked:
            twin = _construct(kind, settings, fields)
            assert isinstance(model, Model) and isinstance(twin, Model)
            with _building(settings.seed), tensor_float_32(False):
                checks.require_sound(model, twin)
            _checked.add(key)
    return model
