"""`init` leaves out what gives an outcome away, and splits by the event's own time."""

import numpy as np
import pandas as pd
import pytest

import ctrmill
from tests.support.logs_rig import recipe_of

ROWS = 2000
RANDOM = np.random.default_rng(0)
PRICE = RANDOM.normal(size=ROWS).round(3)
CLICK = RANDOM.random(ROWS) < 1 / (1 + np.exp(1.5 - PRICE))
SOME = CLICK & (RANDOM.random(ROWS) < 0.3)
LOG = pd.DataFrame({"price": PRICE, "site": RANDOM.choice(list("abcdef"), ROWS), "click": CLICK.astype(int)})


@pytest.mark.parametrize(
    "after",
    [np.where(SOME, "cart", "none"), np.where(SOME, np.arange(ROWS), -999), [["a", "b"] * int(own) for own in SOME]],
    ids=["word", "number", "list"],
)
def test_a_column_that_only_clicks_fill_is_left_out_however_it_spells_nothing(after):
    found = ctrmill.init(LOG.assign(after=after))
    assert found.fields == ("price", "site") and '"after", which is filled only where' in found.notes[0]


def test_rows_without_a_label_are_not_taken_for_negatives():
    labelled = np.arange(ROWS) % 20 == 0
    log = LOG.assign(click=np.where(labelled, CLICK, np.nan), panel=np.where(labelled, "in", "out"), after=CLICK * 2.5)
    assert set(ctrmill.init(log, label="click").fields) == {"price", "site", "panel"}


def test_the_logarithm_of_a_target_is_a_leak():
    watched = np.random.default_rng(1).lognormal(0, 1.5, ROWS)
    log = LOG.drop(columns="click").assign(watched=watched, logged=np.log(watched))
    assert ctrmill.init(log, target="watched").fields == ("price", "site")


def test_a_leak_is_found_in_a_log_that_is_sorted_by_its_label(tmp_path):
    log = pd.concat([LOG.assign(played=CLICK * 2.5)] * 14).sort_values("click")
    log.assign(price=np.random.default_rng(1).normal(size=len(log))).to_csv(tmp_path / "log.csv", index=False)
    assert ctrmill.init(tmp_path / "log.csv").fields == ("price", "site")


@pytest.mark.parametrize("name", ["signup_time", "user_created_at"])
def test_the_time_of_a_user_is_not_that_of_the_event(name):
    days = pd.date_range("2024-01-01", periods=ROWS, freq="10min")
    log = LOG.assign(**{name: days[::-1] - pd.Timedelta(days=400)})
    assert recipe_of(ctrmill.init(log).recipe).time is None
    assert recipe_of(ctrmill.init(log.assign(date=days.strftime("%Y-%m-%d"))).recipe).time == "date"


def test_the_user_and_the_time_of_a_basket_are_no_leak_though_its_rows_share_a_label():
    basket = np.arange(ROWS) // 20
    times = pd.date_range("2024-01-01", periods=ROWS, freq="10min")[basket].strftime("%F %T")
    log = LOG.assign(click=CLICK[basket].astype(int), CustomerID=basket * 37 % 101, InvoiceDate=times)
    recipe = recipe_of(ctrmill.init(log.assign(Quantity=np.arange(ROWS) % 12 + 1)).recipe)
    assert (recipe.time, recipe.keys) == ("InvoiceDate", ("CustomerID",))
    assert "Quantity" in recipe.numeric
