"""A version's id survives new options and renamed classes."""

from dataclasses import asdict, dataclass, fields, make_dataclass

from ctrmill.formats.core.metadata.digests import canonical, digest
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe, load_recipe


@dataclass(frozen=True, kw_only=True)
class LaterLists(Lists):
    later_option: str | None = None


def recipe_digest(lists):
    return digest(canonical(Recipe(lists=(lists,)), "recipe"))


def test_a_new_option_changes_the_digest_only_when_it_is_used():
    released = recipe_digest(Lists(fields=("tags",)))
    assert recipe_digest(LaterLists(fields=("tags",))) == released
    assert recipe_digest(LaterLists(fields=("tags",), later_option="on")) != released


def test_the_name_of_the_class_and_the_order_of_its_keys_do_not_matter():
    lists = Lists(fields=("tags",), max_items=3)
    other = make_dataclass(
        "Renamed", [(each.name, object, each.default) for each in reversed(fields(lists))], kw_only=True
    )(**asdict(lists))
    assert canonical(other, "lists") == canonical(lists, "lists")


def test_a_stored_recipe_reads_back_whole():
    from ctrmill.formats.core.metadata.documents import check

    recipe = load_recipe("criteo-wdl")
    assert check(Recipe, canonical(recipe, "recipe"), "") == recipe
