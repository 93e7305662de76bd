"""From raw click logs to trained click-through models.

The names below, those of `ctrmill.models`, and the commands are the whole public API. Each name is imported when
it is first used.
"""

import re
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctrmill.formats.core.errors import CtrmillError as CtrmillError
    from ctrmill.formats.core.errors import DataError as DataError
    from ctrmill.formats.core.errors import GateError as GateError
    from ctrmill.formats.core.errors import UsageError as UsageError
    from ctrmill.jobs.commands.compare import compare as compare
    from ctrmill.jobs.commands.convert import convert as convert
    from ctrmill.jobs.commands.daily import daily as daily
    from ctrmill.jobs.commands.daily import rollback as rollback
    from ctrmill.jobs.commands.daily import status as status
    from ctrmill.jobs.commands.demo import demo as demo
    from ctrmill.jobs.commands.embeddings import embeddings as embeddings
    from ctrmill.jobs.commands.evaluate import evaluate as evaluate
    from ctrmill.jobs.commands.export import export as export
    from ctrmill.jobs.commands.fit import fit as fit
    from ctrmill.jobs.commands.head import head as head
    from ctrmill.jobs.commands.init import init as init
    from ctrmill.jobs.commands.predict import predict as predict
    from ctrmill.jobs.commands.rank import rank as rank
    from ctrmill.jobs.commands.recommend import recommend as recommend
    from ctrmill.jobs.commands.run import run as run
    from ctrmill.jobs.commands.runs import runs as runs
    from ctrmill.jobs.commands.serve import serve as serve
    from ctrmill.jobs.commands.similar import similar as similar
    from ctrmill.jobs.commands.slim import slim as slim
    from ctrmill.jobs.commands.synth import synth as synth
    from ctrmill.jobs.commands.tune import tune as tune
    from ctrmill.jobs.commands.versions import diff_versions as diff_versions
    from ctrmill.jobs.commands.versions import gc_versions as gc_versions
    from ctrmill.jobs.commands.versions import list_versions as list_versions
    from ctrmill.jobs.commands.versions import show_version as show_version
    from ctrmill.jobs.commands.versions import tag_version as tag_version
    from ctrmill.jobs.commands.versions import verify_version as verify_version
    from ctrmill.jobs.enrich import enrich as enrich
    from ctrmill.jobs.library import read_batches as read_batches
    from ctrmill.jobs.library import register as register
    from ctrmill.jobs.library import tf_dataset as tf_dataset
    from ctrmill.jobs.library import write_batches as write_batches
    from ctrmill.jobs.prepare import prepare as prepare

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any name
    # Each public name's module, from the imports above.
    _IMPORTS = re.findall(r"from (ctrmill\S+) import (\w+) as", __spec__.loader.get_source(__name__))
    _MODULES = {name: module for module, name in _IMPORTS}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'ctrmill' has no attribute '{name}'")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
