"""Names for a model's layers and weights that are the same in every process, as checkpoints need.

Keras's own names count the layers made so far (`dense_3`). Here a layer goes by the name that it was given, or else by
the attribute that holds it: the kernel of `self.hidden[1]` is `hidden.1.kernel`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

_BATCH_NORM = {"gamma": "scale", "beta": "shift", "moving_mean": "mean", "moving_variance": "variance"}


def _within(path: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _within(f"{path}.{key}", item)
    else:
        yield path, value


def _held(layer: Any, kind: type) -> list[Any]:
    """List the objects of one type that a layer's attributes hold, once each. Keras has no public list of them."""
    return list({id(item): item for _, item in _within("", vars(layer)) if isinstance(item, kind)}.values())


def _attributes(layer: Any) -> dict[int, str]:
    """Give the path of all that the layer holds, by `id`. Private lists of layers and the like name nothing."""
    paths: dict[int, str] = {}
    for name, value in vars(layer).items():
        if not re.fullmatch(r"_(self_.*|.*layers|.*variables|.*operations.*|functional)", name):
            for path, item in _within(name.lstrip("_"), value):
                paths.setdefault(id(item), path)
    return paths


def is_batch_norm(layer: Any) -> bool:
    return type(layer).call is keras.layers.BatchNormalization.call


def _is_automatic(name: str, kind: str) -> bool:
    return re.sub(r"^(forward|backward)_|_\d+$", "", name).replace("_", "") == kind.lower().replace("_", "")


def layers(model: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the model and every layer within it, once each, with its name. The model's own name is empty."""
    seen = set() if seen is None else seen
    seen.add(id(model))
    yield prefix.rstrip("."), model
    paths = _attributes(model)
    inner = model.layers if isinstance(model, keras.Model) else _held(model, keras.layers.Layer)
    for index, layer in enumerate(inner):
        if id(layer) not in seen:
            automatic = _is_automatic(layer.name, type(layer).__name__)
            yield from layers(layer, f"{prefix}{paths.get(id(layer), index) if automatic else layer.name}.", seen)


def weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield every weight of the model, once each, with its name."""
    seen = set()
    for prefix, layer in layers(model):
        paths = _attributes(layer)
        for index, weight in enumerate(_held(layer, keras.Variable)):
            if id(weight) not in seen:
                seen.add(id(weight))
                name = paths.get(id(weight), str(index)) if _is_automatic(weight.name, "variable") else weight.name
                name = _BATCH_NORM.get(name, name) if is_batch_norm(layer) else name
                yield f"{prefix}.{name}".lstrip("."), weight
