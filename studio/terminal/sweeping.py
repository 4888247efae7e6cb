"""`train` with a `sweep:` in its recipe, and `sweep`: see each run to its end, then rank them."""

from ..errors import InputError, TuneloftError
from ..jobs import runs, sweeps
from ..jobs.views import SweepView
from ..store.database import Store
from ..store.tables import Status
from .judging import held_out_figures, setting_text
from .output import print_json, print_table, remark, say
from .waiting import caught_up_store, wait_for


def follow(id: str, as_json: bool) -> None:
    see_through(caught_up_store(), id, as_json)


def see_through(store: Store, id: str, as_json: bool) -> None:
    queued = sorted((place.run for place in sweeps.ranking(store, id).places), key=lambda run: run.queued_at)
    for number, run in enumerate(queued, start=1):
        if (run := runs.get_run(store, run.id)).active:
            remark(f"Sweep {id}: run {number} of {len(queued)}.")
            if (run := wait_for(store, run, stop=lambda: sweeps.stop_sweep(store, id))).error:
                remark(f"{run.name} failed. {run.error}", "red")

    ranking = sweeps.ranking(store, id)
    members = [place.run for place in ranking.places]
    if members and all(run.bad_input for run in members):
        raise InputError(members[0].error)
    if as_json:
        print_json(SweepView.of(ranking).model_dump(mode="json"))
    else:
        _show(ranking)
    if unfinished := [run.id for run in members if run.status != Status.finished]:
        raise TuneloftError(
            f"Of the sweep's runs, these did not finish: {', '.join(unfinished)}. "
            "`tuneloft show RUN` says why, and `tuneloft resume RUN` goes on."
        )


def _show(ranking: sweeps.Ranking) -> None:
    figures = held_out_figures([place.run for place in ranking.places])
    rows = [
        (
            str(place.rank or ""),
            place.run.id,
            *map(setting_text, place.settings.values()),
            *(cells[number] for cells in figures.values()),
            place.run.verdict.headline if place.run.verdict else place.run.status,
        )
        for number, place in enumerate(ranking.places)
    ]
    say(f"{ranking.sweep.name} ({ranking.sweep.id})", "bold")
    print_table(("Rank", "Run", *ranking.sweep.grid, *figures, "Verdict"), rows)
    if ranking.caveat:
        say(ranking.caveat, "yellow")
