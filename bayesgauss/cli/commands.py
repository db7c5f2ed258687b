"""The subcommands: read a file, call the library, write the result."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

import bayesgauss as bg
from bayesgauss.cli.arguments import MODEL_OPTIONS
from bayesgauss.cli.matching import FeatureMatcher, get_column_names
from bayesgauss.execution.executors import MIN_COMPILED_ROWS
from bayesgauss.fitting.result import get_fit_result
from bayesgauss.io.atomic import open_atomic
from bayesgauss.io.files import TEXT, ReadOptions
from bayesgauss.io.numbers import MISSING_TEXT
from bayesgauss.io.reader import TableReader, format_values
from bayesgauss.io.writer import write_csv

BATCH_ELEMENT_COUNT = 2**21
_MAX_EXPLAINED_ROWS = 256  # in a batch, so that its cost stays within the limit of bg.explain
_SHORT_TITLES = {
    "calibration_error": "calibration",
    "error_minus_ml": "error-ML",
    "log_loss_minus_ml": "log_loss-ML",
}


def run_compare(arguments: Namespace) -> None:
    validate_outputs([arguments.output, arguments.plot], [arguments.data, arguments.test])
    X, y, groups, categorical = read_training_set(arguments)
    options: dict[str, Any] = {"cv": arguments.cv, "groups": groups, "auto": arguments.auto}
    options["isolated_values"] = arguments.isolated_values or "missing"
    if arguments.covariance_type:
        options["covariance_types"] = list(dict.fromkeys(arguments.covariance_type))
    if arguments.test:
        names = [arguments.label, *X]
        reader = _open_reader(arguments.test, names, arguments, arguments.test_sheet)
        X_test, y_test = reader.read_labeled(
            names[0], names[1:], (), categorical, is_training=False
        )
        X_test.columns = X.columns
        if arguments.test.samefile(arguments.data) and X_test.astype(str).equals(X.astype(str)):
            raise ValueError(
                f"--test {arguments.test} gives the training rows. Name another file, or another "
                "sheet with --test-sheet."
            )
        if unknown := sorted(set(y_test.tolist()) - set(y.tolist())):
            message = f"{arguments.test} has labels absent from training: {format_values(unknown)}."
            warnings.warn(message, stacklevel=1)
        options["test"] = X_test, y_test
    scores = bg.compare(X, y, categorical_features=categorical, **options)

    if arguments.plot:
        _save_plot(scores, arguments.plot)
    if arguments.output:
        with open_atomic(arguments.output) as file:
            write_csv(file, [pa.Table.from_pandas(scores.reset_index())])
    print(_format_scores(scores))


def run_fit(arguments: Namespace) -> None:
    validate_outputs([arguments.output], [arguments.data])
    bg.save(_fit_classifier(arguments), arguments.output)


def run_summary(arguments: Namespace) -> None:
    validate_outputs([arguments.output], [arguments.data])
    if arguments.label is not None:
        model = _fit_classifier(arguments)
    else:
        try:
            model = bg.load(arguments.data)
        except ValueError as error:
            raise ValueError(f"{error} If it is a data file, pass --label.") from None
    summary = model.summary()
    is_html = arguments.output and arguments.output.suffix.lower() in (".html", ".htm")
    text = f'<!DOCTYPE html>\n<meta charset="utf-8">\n{summary.to_html()}' if is_html else summary
    with _open_output(arguments.output) as file:
        file.write(f"{text}\n".encode())


def run_predict(arguments: Namespace) -> None:
    validate_outputs([arguments.output], [arguments.model, arguments.data])
    model = bg.load(arguments.model)
    schema = get_fit_result(model).schema
    groups = [] if arguments.groups is None else [arguments.groups]
    names = [*get_column_names(schema), *arguments.id, *groups]
    reader = _open_reader(arguments.data, names, arguments)
    matcher = FeatureMatcher(schema, reader, arguments)
    ids = reader.find_id_columns(groups or arguments.id)
    labels = pa.array(model.classes_)

    max_rows = max(1, BATCH_ELEMENT_COUNT // (len(labels) + schema.feature_count))
    max_rows = min(max_rows, MIN_COMPILED_ROWS - 1)  # parsing dominates, so avoid compilation
    if arguments.explain:
        row_size = len(labels) * schema.feature_count
        max_rows = min(max_rows, _MAX_EXPLAINED_ROWS, max(1, BATCH_ELEMENT_COUNT // row_size))
    batches = reader.read_batches(matcher.columns, matcher.categorical_columns, ids, max_rows)
    is_terminal = not arguments.output and sys.stdout.isatty()  # a bar would overwrite the rows
    bar = tqdm(
        total=reader.file.row_count, unit=" rows", unit_scale=True, disable=is_terminal or None
    )

    @cache  # once, not for each batch
    def report_interval_kind(kind: str) -> None:
        bar.write(f"lower and upper: {100 * arguments.interval:g}% {kind} intervals", sys.stderr)

    def create_table(id_columns: list[pa.Array], by_class: dict[str, np.ndarray]) -> pa.Table:
        header = [*(reader.names[index] for index in ids), "predicted"]
        header += [f"{prefix}_{label}" for prefix in by_class for label in labels.to_pylist()]
        columns = [*id_columns, labels.take(by_class["p"].argmax(1))]
        columns += [pa.array(column) for values in by_class.values() for column in values.T]
        return pa.table(columns, names=header)

    def predict_batch(frame: pd.DataFrame, id_columns: list[pa.Array]) -> pa.Table:
        X = matcher.convert_rows(frame)
        by_class = {"p": model.predict_proba(X)}
        if arguments.set:
            by_class["in_set"] = model.predict_set(X, arguments.set)
        if arguments.interval:
            intervals = bg.uncertainty(model, X, arguments.interval)
            report_interval_kind(intervals.interval)
            by_class |= {name: intervals[name].values for name in ("lower", "upper")}
        table = create_table(id_columns, by_class)
        if arguments.explain:
            contribution = bg.explain(model, X).contribution.values
            contribution = contribution[np.arange(len(X)), :, by_class["p"].argmax(1)]
            table = _append_contributions(table, contribution, matcher.names, arguments.explain)
        bar.update(len(X))
        return table

    def predict_groups() -> pa.Table:
        frame, subjects = _collect_subjects(batches, reader, arguments.groups, bar)
        encoded = subjects.dictionary_encode()  # numbers them in order of first appearance
        proba = model.predict_group_proba(matcher.convert_rows(frame), encoded.indices.to_numpy())
        return create_table([encoded.dictionary], {"p": proba.to_numpy()})

    with _open_output(arguments.output) as file, bar:
        tables = [predict_groups()] if groups else (predict_batch(*batch) for batch in batches)
        write_csv(file, tables)


def _append_contributions(
    table: pa.Table, contribution: np.ndarray, names: dict[int, str], count: int
) -> pa.Table:
    """Append each row's ``count`` largest contributions in absolute value. A zero is left empty."""
    feature_names = pa.array(map(names.get, range(contribution.shape[1])), pa.string())
    ranking = np.argsort(-np.abs(contribution), axis=1, kind="stable")[:, :count]
    for rank, features in enumerate(ranking.T, 1):
        values = contribution[np.arange(len(features)), features]
        indices = pa.array(features, mask=values == 0)
        table = table.append_column(f"feature_{rank}", feature_names.take(indices))
        table = table.append_column(f"contribution_{rank}", pa.array(values, mask=values == 0))
    return table


def _collect_subjects(
    batches: Iterable[tuple[pd.DataFrame, list[pa.Array]]],
    reader: TableReader,
    name: str,
    bar: tqdm,
) -> tuple[pd.DataFrame, pa.Array]:
    """Return all rows and their values in the column ``name``, since a subject may span batches."""
    frames = []
    parts = []
    for frame, (part,) in batches:
        frames.append(frame)
        parts.append(pa.concat_arrays([part]))  # a slice would keep the batch's text in memory
        bar.update(len(frame))
    subjects = pa.concat_arrays(parts)
    is_missing = subjects.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if subjects.type == TEXT:
        markers = [""] if reader.file.has_nulls else MISSING_TEXT
        is_missing |= np.asarray(pc.is_in(subjects, pa.array(markers)))
    if is_missing.any():
        raise ValueError(
            f"{reader.path}: column {name!r} is missing in record {is_missing.argmax() + 1:,}. "
            "Give every row a group."
        )
    return pd.concat(frames, ignore_index=True), subjects


def _fit_classifier(arguments: Namespace) -> Any:
    X, y, groups, categorical = read_training_set(arguments)
    model = {
        "ml": bg.GaussianClassifier(),
        "mode": bg.BayesianGaussianClassifier(point_estimate=True),
        "predictive": bg.BayesianGaussianClassifier(),
        "calibrated": bg.BayesianGaussianClassifier(calibrate=True),
        "mixture": bg.BayesianMixtureClassifier(),
        "auto": bg.AutoGaussianClassifier(),
    }[arguments.method]
    given = {
        name: value for name in MODEL_OPTIONS if (value := getattr(arguments, name)) is not None
    }
    return model.set_params(categorical_features=categorical, **given).fit(X, y, groups=groups)


def _format_scores(scores: pd.DataFrame) -> str:
    """Format the comparison for a terminal, with each standard error beside its score."""

    def format_column(template: str, *names: str) -> list[str]:
        rows = scores[list(names)].to_numpy(float)
        return ["" if np.isnan(row[0]) else template.format(*row) for row in rows]

    def format_table(*names: str) -> pd.DataFrame:
        columns = {name: format_column("{:.3f} ({:.3f})", name, f"{name}_se") for name in names}
        return pd.DataFrame(columns, scores.index).rename(columns=_SHORT_TITLES)

    first = format_table("error", "log_loss", "brier", "calibration_error")
    second = format_table("balanced_accuracy", "auc", "error_minus_ml", "log_loss_minus_ml")
    first["evidence"] = format_column("{:.1f}", "log_evidence")
    first["not_ML"] = format_column("{:.1%}", "disagrees_with_ml")
    schemes = scores["held_out"][scores["error"].notna()]
    others = [f"; {key[0]}: {each}" for key, each in schemes.items() if each != schemes.iloc[0]]
    return (
        f"{first.to_string()}\n\n{second.to_string()}\n\n"
        f"Held out: {schemes.iloc[0]}{''.join(others)}. Standard errors are in brackets.\n"
        "Lower is better, except for evidence, balanced_accuracy and auc. evidence: log p(X, y).\n"
        "not_ML: rows decided otherwise than by ML. -ML: the paired difference from ML."
    )


def _open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    return open_atomic(path) if path else nullcontext(sys.stdout.buffer)


def _save_plot(scores: pd.DataFrame, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.switch_backend("agg")  # needs no display
    figure: Any = bg.plot.comparison(scores).figure
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    pyplot.close(figure)


def _open_reader(
    path: Path, expected_names: Sequence[str], arguments: Namespace, sheet: str | None = None
) -> TableReader:
    options = {
        name: value for name, value in vars(arguments).items() if name in ReadOptions._fields
    }
    options["sheet"] = sheet or arguments.sheet
    return TableReader(path, expected_names, ReadOptions(**options))


def read_training_set(arguments: Namespace) -> tuple[pd.DataFrame, np.ndarray, Any, list[str]]:
    """Return X, y, any groups, and the names of the categorical columns."""
    reader = _open_reader(arguments.data, [arguments.label, *arguments.features], arguments)
    ignored = [*arguments.id, *arguments.ignore]
    X, y = reader.read_labeled(
        arguments.label, arguments.features, ignored, arguments.categorical, groups=arguments.groups
    )
    groups = None if arguments.groups is None else X.pop(X.columns[-1]).to_numpy()
    classes = pd.unique(y).tolist()
    categorical = list(X.select_dtypes(exclude="number"))
    parts = [f"{len(X):,} rows", f"{X.shape[1]:,} features: {format_values(list(X))}"]
    parts += [f"{len(categorical):,} categorical: {format_values(categorical)}"] * bool(categorical)
    print(*parts, f"{len(classes):,} classes: {format_values(classes)}", sep="; ", file=sys.stderr)
    return X, y, groups, categorical


def validate_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Raise ValueError for an output that cannot be written or would overwrite another file."""
    used_paths = [path for path in inputs if path]
    for output in filter(None, outputs):
        if output.is_dir():
            raise ValueError(f"{output} is a directory. Name a file to write.")
        if not output.parent.is_dir():
            raise ValueError(f"{output} cannot be written: there is no directory {output.parent}.")
        for other in used_paths:
            both_exist = output.exists() and other.exists()
            if output.samefile(other) if both_exist else output.resolve() == other.resolve():
                raise ValueError(f"Writing {output} would overwrite {other}. Choose another name.")
        used_paths.append(output)
