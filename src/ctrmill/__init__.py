"""From raw click logs to trained click-through models.

The names below, and the commands, are the whole public API. Each is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctrmill.formats.errors import CtrmillError as CtrmillError
    from ctrmill.formats.errors import DataError as DataError
    from ctrmill.formats.errors import GateError as GateError
    from ctrmill.formats.errors import UsageError as UsageError
    from ctrmill.jobs.compare import compare as compare
    from ctrmill.jobs.convert import convert as convert
    from ctrmill.jobs.demo import demo as demo
    from ctrmill.jobs.evaluate import evaluate as evaluate
    from ctrmill.jobs.export import export as export
    from ctrmill.jobs.fit import fit as fit
    from ctrmill.jobs.head import head as head
    from ctrmill.jobs.init import init as init
    from ctrmill.jobs.library import read_batches as read_batches
    from ctrmill.jobs.library import register as register
    from ctrmill.jobs.library import tf_dataset as tf_dataset
    from ctrmill.jobs.library import write_batches as write_batches
    from ctrmill.jobs.predict import predict as predict
    from ctrmill.jobs.prepare import prepare as prepare
    from ctrmill.jobs.rank import rank as rank
    from ctrmill.jobs.run import run as run
    from ctrmill.jobs.similar import similar as similar
    from ctrmill.jobs.slim import slim as slim
    from ctrmill.jobs.synth import synth as synth
    from ctrmill.jobs.versions import diff_versions as diff_versions
    from ctrmill.jobs.versions import gc_versions as gc_versions
    from ctrmill.jobs.versions import list_versions as list_versions
    from ctrmill.jobs.versions import show_version as show_version
    from ctrmill.jobs.versions import tag_version as tag_version
    from ctrmill.jobs.versions import verify_version as verify_version

_MODULES = {
    "CtrmillError": "formats.errors",
    "DataError": "formats.errors",
    "GateError": "formats.errors",
    "UsageError": "formats.errors",
    "compare": "jobs.compare",
    "convert": "jobs.convert",
    "demo": "jobs.demo",
    "evaluate": "jobs.evaluate",
    "export": "jobs.export",
    "fit": "jobs.fit",
    "head": "jobs.head",
    "init": "jobs.init",
    "read_batches": "jobs.library",
    "register": "jobs.library",
    "tf_dataset": "jobs.library",
    "write_batches": "jobs.library",
    "predict": "jobs.predict",
    "prepare": "jobs.prepare",
    "rank": "jobs.rank",
    "run": "jobs.run",
    "similar": "jobs.similar",
    "slim": "jobs.slim",
    "synth": "jobs.synth",
    "diff_versions": "jobs.versions",
    "gc_versions": "jobs.versions",
    "list_versions": "jobs.versions",
    "show_version": "jobs.versions",
    "tag_version": "jobs.versions",
    "verify_version": "jobs.versions",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any name
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'ctrmill' has no attribute '{name}'")
        return getattr(import_module(f"ctrmill.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
