"""The arguments of `calibrate`, checked, as a flat list of measurements."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from uq_surrogates.core.dependence import Rows
from uq_surrogates.core.surface import Surface
from uq_surrogates.core.tables import (
    Array,
    Indices,
    check_row_labels,
    column_names,
    pick_columns,
    pick_from_row,
    read_numbers,
    row_names,
)


class Measurements(NamedTuple):
    """M measurements at r settings. Without `at` there is one setting, of no inputs."""

    values: Array  # (M,)
    noise: Array | None  # (M,), if it was given
    rows: Indices  # (M,): the setting of each,
    outputs: Indices  # and its output
    known: list[int]  # the positions of the inputs in `at`
    settings: Array  # (r, len(known))
    given_noise: Any  # in the user's shape

    def put_in(self, surface: Surface) -> Surface:
        """The surface, with the settings in place of their inputs' laws."""
        if not self.known:
            return surface
        return replace(surface, inputs=surface.inputs.changed({}, table=Rows(self.known, self.settings)))


def read_table(surface: Surface, given: Any, r: int, label: str) -> Array:
    """Numbers or NaN, with the outputs put in order if they have names."""
    is_row = column_names(given) is None and (r == 1 or surface.m > 1)
    found = row_names(given) if is_row else column_names(given)
    if found and found != list(range(surface.m)):
        if not surface.names and (len(found), surface.m) != (1, 1):
            raise ValueError(f"{label} has names, but the outputs have none: give an array, or fit to a named table")
        names = surface.names or found
        given = pick_from_row(given, names, label) if is_row else pick_columns(given, names, label, missing=True)
    return read_numbers(given, label, missing=True)


def read_measurements(surface: Surface, measured: Any, noise: Any, at: Any) -> Measurements:
    if at is not None and not 0 < len(column_names(at) or []) < surface.d:
        raise ValueError(
            "at must be a table of some inputs but not all, and no other columns: {name or position: values}"
        )
    known, settings = ([], np.empty((1, 0))) if at is None else surface.inputs.read_rows(at, "at")
    check_row_labels(at, measured, "at and measured")
    check_row_labels(at, noise, "at and noise")
    r, m = shape = len(settings), surface.m
    whole = {shape, (r * m,)} if 1 in shape else {shape}

    values = read_table(surface, measured, r, "measured")
    if values.shape not in whole:
        wanted = f"a row of {m} outputs for each of the {r} rows of at" if known else f"the {m} outputs, or at="
        raise ValueError(f"measured has shape {values.shape}: give {wanted}")
    values = values.reshape(shape)
    present = ~np.isnan(values)
    if not present.any():
        raise ValueError("measured holds only NaN: give at least one measurement")

    order = np.lexsort([*values.T, *settings.T])  # so that the rows' order does not matter
    order = order[present[order].any(axis=1)]
    rows, outputs = np.nonzero(present[order])
    sizes = None
    if noise is None:
        n_free = np.delete(np.less(*surface.inputs.support), known).sum()
        if len(rows) <= n_free or (known and 1 in present.sum(axis=0)):
            raise ValueError("give noise: to infer it takes more measurements than parameters, and two of each output")
    else:
        noise = read_table(surface, noise, r, "noise")
        if noise.shape not in whole | {(1,), (m,), (1, m)}:
            raise ValueError(f"noise has shape {noise.shape}: give one number, or one per output or measurement")
        sizes = np.broadcast_to(noise.reshape(r if noise.size == r * m else 1, -1), shape)[order[rows], outputs]
        if not (sizes > 0).all():
            raise ValueError("noise is a standard deviation and must be positive: leave it out to have it inferred")
        noise = noise.squeeze()[()]
    return Measurements(values[order[rows], outputs], sizes, rows, outputs, known, settings[order], noise)
