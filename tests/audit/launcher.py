#!/usr/bin/env python
"""`pgveil`, with the patches that PATCHES names applied in this process. The product has no such switch.

A patch whose target has gone stops the launch.
"""

import os
import pkgutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

from pgveil.accountant.noise import Gaussian
from pgveil.cli.main import main
from pgveil.model.release import UNIT, edge

_SAMPLERS = ("accountant.noise.draw", "accountant.noise.draw_laplace")


def wrap(target, wrapper):
    """The wrapper gets the original, and then its arguments."""
    original = pkgutil.resolve_name(f"pgveil.{target}")
    mock.patch(f"pgveil.{target}", lambda *args, **named: wrapper(original, *args, **named)).start()


def no_clipping():
    def in_full(entry, bounds):
        parts = zip(entry, bounds, entry[len(bounds) :], strict=False)
        return [*bounds, *(int(total * edge(cell - bound)) for cell, bound, total in parts)]

    wrap(
        "accountant.totals.clip", lambda clip, rows, bounds: clip([in_full(e, bounds) for e in rows], bounds)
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

    wrap("proxy.answer.calibrate", unshifted)


def exact_bound():
    class Silent(Gaussian):
        def release(self, exact, sensitivity):
            return [value / sensitivity for value in exact]

    wrap(
        "accountant.release.take_census", lambda take, cells, grid, look: take(cells, grid, Silent(look.rho))
    )


def no_guards():
    wrap(
        "rewriter.bounded.pooled.Renderer",
        lambda new, *args, **named: new(*args, **named | {"guarded": False}),
    )


def deaf_mechanisms():
    """Not a fault. No mechanism hears its input, so a reply that still depends on one person has a leak."""

    def fixed(_release, _noise, exact, _sensitivity):
        return [3.0 * (at < 8) for at in range(len(exact))]

    def two_or_more(_select, _selection, weights):
        return {at: 3.0 for at, weight in enumerate(weights) if weight >= 2 * UNIT}

    wrap("accountant.noise.Gaussian.release", fixed)
    wrap("accountant.noise.Laplace.release", fixed)
    wrap("accountant.selection.Selection.select", two_or_more)
    wrap("accountant.release.choose", lambda _choose, _rho, contests, _sensitivity: [0] * len(contests))
    wrap("proxy.pace.delay", lambda *_: 0)  # Time is not compared.


def serving(deployment, *patches):
    """Like `deployment.serving()`, through this launcher."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PATCHES": " ".join(patch.__name__ for patch in patches)}
    stack = ExitStack()
    with mock.patch("support.proxy.PGVEIL", __file__):
        stack.enter_context(deployment.serving(env=env))
    return stack


if __name__ == "__main__":
    for name in os.environ["PATCHES"].split():
        globals()[name]()
    main()
