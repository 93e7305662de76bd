"""The architectures. A new one is a file here and a line in `ARCHITECTURES`."""

from collections.abc import Mapping
from typing import Any

from ctrmill.formats.core import documents
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Model
from ctrmill.train.models.dcnv2 import DcnV2
from ctrmill.train.models.deepfm import DeepFm
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.models.linear import FactorisationMachine, LogisticRegression
from ctrmill.train.models.wide_deep import WideDeep
from ctrmill.train.models.word2vec import Word2Vec
from ctrmill.train.settings import Settings

ARCHITECTURES: dict[str, type[Model]] = {
    "dcnv2": DcnV2,
    "deepfm": DeepFm,
    "esmm": Esmm,
    "fm": FactorisationMachine,
    "lr": LogisticRegression,
    "wide-deep": WideDeep,
    "word2vec": Word2Vec,
}


def check_settings(values: Mapping[str, Any], source: str = "The model's settings") -> Settings:
    name = values.get("architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise UsageError(f"{source}: 'architecture' must be one of {', '.join(ARCHITECTURES)}, not {name!r}.")
    return documents.check(ARCHITECTURES[name].SETTINGS, dict(values), source)


def build(settings: Settings, shape: Shape) -> Model:
    return ARCHITECTURES[settings.architecture](settings, shape)
