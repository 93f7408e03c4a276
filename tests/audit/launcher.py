#!/usr/bin/env python
"""`pgveil`, with the patches that PATCHES names applied in this process. The product has no such switch.

A patch whose target has gone stops the launch. All that the audit's comparisons know of the product's
insides is here.
"""

import os
import pickle
import pkgutil
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.cli.main import main
from pgveil.model.exact import BinTotals
from pgveil.model.release import UNIT, bin_edge

_SAMPLERS = ("accountant.mechanisms.noise.draw", "accountant.mechanisms.noise.draw_laplace")
_ROWS_MARK = "/* the rows */"


def wrap(target, wrapper):
    """The wrapper gets the original, and then its arguments."""
    original = pkgutil.resolve_name(f"pgveil.{target}")
    mock.patch(f"pgveil.{target}", lambda *args, **named: wrapper(original, *args, **named)).start()


def _silenced():
    """Gives a wrapper under which this thread draws only zeros."""
    state = threading.local()
    wrap(_SAMPLERS[0], lambda draw, count: [0] * count if getattr(state, "is_silent", False) else draw(count))

    def without_noise(mechanism, *args, **named):
        state.is_silent = True
        try:
            return mechanism(*args, **named)
        finally:
            state.is_silent = False

    return without_noise


def no_clipping():
    def in_full(entry, bounds):
        sizes = zip(entry.bins, bounds, entry.totals, strict=True)
        return BinTotals(bounds, [int(total * bin_edge(bin - bound)) for bin, bound, total in sizes])

    wrap(
        "accountant.mechanisms.clipping.clip",
        lambda clip, rows, bounds: clip([in_full(e, bounds) for e in rows], bounds),
    )
    wrap(
        "accountant.mechanisms.clipping.clip_with_excess",
        lambda clip, rows, bound: clip([in_full(e, [bound]) for e in rows], bound),
    )


def half_the_noise():
    for sampler in _SAMPLERS:
        wrap(sampler, lambda draw, count: [sample // 2 for sample in draw(count)])


def no_noise():
    for sampler in _SAMPLERS:
        wrap(sampler, lambda _draw, count: [0] * count)


def no_shift():
    def unshifted(calibrate, *args):
        mechanisms = calibrate(*args)
        return replace(mechanisms, selection=replace(mechanisms.selection, min_group_size=1))

    wrap("engine.answer.calibrate", unshifted)


def exact_bound():
    class Silent(Gaussian):
        def release(self, exact, sensitivity):
            return [value / sensitivity for value in exact]

    wrap(
        "accountant.mechanisms.histogram.noisy_histogram",
        lambda take, bins, grid, look, odometer: take(bins, grid, Silent(look.rho), odometer),
    )


def unscaled_values():
    """Each value counts as if its person had no more than the bound."""
    wrap(
        "accountant.mechanisms.ranks.value_weights",
        lambda weights, bins, unit: weights(bins.clip(max=bins.min(initial=99)), unit),
    )


def exact_probes():
    wrap("accountant.mechanisms.quantiles._Searcher._probe", _silenced())


def unweighted_rungs():
    """One person's value counts as much as a crowd's."""
    wrap(
        "accountant.mechanisms.distinct.count_shared",
        lambda count, entries, octave: count([replace(each, octave=99) for each in entries], octave),
    )


def exact_first_looks():
    """No figure is exact, but where a statement stops is."""
    wrap("accountant.mechanisms.steering.size_up", _silenced())


def exact_siblings():
    wrap("accountant.mechanisms.slices._measure_others", _silenced())


def free_top_ups():
    async def unpaid(measure, buyer, order, *args):
        before = buyer._odometer.spent
        tables = await measure(buyer, order, *args)
        if order.aim.held:
            buyer._odometer.spent = before
        return tables

    wrap("engine.purchase.Buyer.measure", unpaid)


def stops_when_truly_empty():
    wrap(
        "accountant.mechanisms.steering.size_up",
        lambda size_up, spec, exact, *args: (size_up(spec, exact, *args)[0], not exact.people),
    )


def no_guards():
    wrap(
        "rewriter.bounded.pooled.Renderer",
        lambda new, *args, **named: new(*args, **named | {"guarded": False}),
    )


def _skip_pass(name):
    wrap(f"rewriter.safety.harden.{name}", lambda _apply, release, *_: release)


def no_tie_breaks():
    _skip_pass("settle_ties")


def no_casts_to_instants():
    _skip_pass("compare_as_instants")


def no_width_limit():
    _skip_pass("limit_widths")


def no_trial_of_constants():
    wrap("engine.statement.trials", lambda *_: None)


def injected_values_as_text():
    """They are then cast only once a row reaches them. A trial would fail first, so that goes too."""
    wrap("rewriter.render.column_array", lambda array, *args: array(*args).rpartition("::")[0] + "::text[]")
    wrap("engine.timing_guard.injected_trial", lambda *_: None)


def sixty_seconds_in_an_offset():
    mock.patch("pgveil.engine.settings._OFFSET", re.compile(r"UTC[-+]15(:[0-9]+)*")).start()


def no_barrier():
    def unfenced(write, renderer, relation):
        sql = write(renderer, relation)
        return re.sub(r" OFFSET 0(\) \w+)$", r"\1", sql) if getattr(relation, "barrier", None) else sql

    wrap("rewriter.render.Renderer._tables", unfenced)


def deaf_mechanisms():
    """Not a fault. No mechanism hears its input, so a reply that still depends on one person has a leak."""

    def fixed(_release, _noise, exact, _sensitivity):
        return [3.0 * (at < 8) for at in range(len(exact))]

    def two_or_more(weigh, candidates):
        weights = [each._replace(value=3.0) for each in weigh(candidates)]
        candidates._passed = {at for at, group in enumerate(candidates.groups) if group.weight >= 2 * UNIT}
        return weights

    wrap("accountant.mechanisms.noise.Gaussian.release", fixed)
    wrap("accountant.mechanisms.noise.Laplace.release", fixed)
    wrap("accountant.mechanisms.candidates.Candidates._weigh", two_or_more)
    wrap(
        "accountant.mechanisms.noise.choose",
        lambda _choose, _rho, contests, _sensitivity: [0] * len(contests),
    )
    no_delay()


def no_delay():
    """Not a fault here, since time is measured separately."""
    wrap("engine.timing_guard.delay", lambda *_: 0)


class Read(NamedTuple):
    """The statement that the proxy sent to the source for one release."""

    sql: str
    spec: object
    totals: Callable  # From the statement's records to the mechanisms' inputs.

    @property
    def rows_sql(self):
        """For the rows that reach the release. The first column is `person`, unless each has one row."""
        public_parts = re.match(r"WITH (.*?)(?:, )?\bnorms AS ", self.sql, re.DOTALL)[1]
        rows = self.sql.split(_ROWS_MARK)[1]
        return f"WITH {public_parts} SELECT * {rows}" if public_parts else f"SELECT * {rows}"


def recording():
    """Not a fault. Writes each release's statement to the file that RECORD names, as it is sent."""
    written = {}

    def write(sql, bounded, *args):
        statement = sql(bounded, *args)
        written[statement] = bounded
        return statement

    def send(read, reader, statement, *args, **named):
        if bounded := written.get(statement):
            with open(os.environ["RECORD"], "ab") as record:
                pickle.dump((statement, bounded.spec, bounded.totals), record)
        return read(reader, statement, *args, **named)

    wrap(
        "rewriter.bounded.per_person.PerPerson._rows",
        lambda rows, *args: _ROWS_MARK + rows(*args) + _ROWS_MARK,
    )
    wrap("rewriter.bounded.pooled.BoundedQuery.sql", write)
    wrap("engine.readers.Reader.read_private", send)


@contextmanager
def serving(deployment, *patches):
    """Like `deployment.serving()`, through this launcher. Gives a function that takes the new recordings."""

    def take_reads():
        reads = []
        while record.peek(1):
            reads.append(Read(*pickle.load(record)))
        return reads

    with tempfile.NamedTemporaryFile() as record, ExitStack() as stack:
        env = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PATCHES": " ".join(patch.__name__ for patch in patches),
            "RECORD": record.name,
        }
        with mock.patch("support.proxy.PGVEIL", __file__):
            stack.enter_context(deployment.serving(env=env))
        yield take_reads


if __name__ == "__main__":
    for name in os.environ["PATCHES"].split():
        globals()[name]()
    main()
