"""`rnnhub predict`."""

import contextlib
import csv
import functools
import gc
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnnhub.cli.common import AsJson, Model, parse_settings, print_json, to_printable
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:
    from rnnhub.tasks.base.pipeline import Pipeline


def predict(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Texts, audio files or tables of numbers; or data.KEY=VALUE settings for reading --input or "
            "standard input. decoding.KEY=VALUE sets an option of the task, such as decoding.top_k=3."
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--input", help="A file with one input per line, or a table, whose columns pass through."),
    ] = None,
    as_json: AsJson = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a forecast, in this .png or .svg file.")] = None,
    device: Annotated[str, typer.Option(help="The device, such as cpu or cuda.")] = "cpu",
    batch_size: Annotated[int, typer.Option(help="The maximum batch size. It does not change results.")] = 256,
    precision: Annotated[
        str, typer.Option(help="float32, bfloat16, float16 or int8, which is the fastest on a CPU.")
    ] = "float32",
) -> None:
    """Run a model on its arguments, a file or standard input. Each input, or forecast step, gives one line."""
    arguments = inputs or []
    data_arguments = [item for item in arguments if re.match(r"data\.\w+=", item)]
    option_arguments = [item for item in arguments if re.match(r"decoding\.\w+=", item)]
    texts = [item for item in arguments if item not in data_arguments + option_arguments]
    if not texts and not file and sys.stdin.isatty():
        batch_size = 1  # interactive input needs each result at once
    with _pause_garbage_collection():
        from rnnhub.data.formats.files import decode_lines, read_lines
        from rnnhub.data.formats.tables import is_table
        from rnnhub.workflows import load
        from rnnhub.workflows.predict import TABLE_SETTINGS, predict_files, predict_table

        pipeline = load.pipeline(model, device=device, batch_size=batch_size, precision=precision)
        options = pipeline.parse_options(_parse_section(option_arguments), "decoding")
    if plot and (not hasattr(pipeline, "plot") or len(texts) + bool(file) > 1):
        raise RnnhubError("--plot draws the forecast of one history, from a model for forecasting.")
    if hasattr(pipeline, "predict_file"):
        paths = [*map(Path, texts), *filter(None, [file])]
        rows = predict_files(pipeline, paths, sys.stdin.buffer, _parse_section(data_arguments), options, plot)
        return _print_records(rows, as_json)
    if texts and (file or data_arguments):
        raise RnnhubError(
            f"Give either texts, or a file and settings such as data.text_column=review; got {texts[0]!r:.60}."
        )
    if pipeline.model.input_modality == "text":
        _check_texts(texts)
    run = functools.partial(pipeline.predict, options=options)
    with _pause_garbage_collection():
        results = run(texts)
    if not texts:
        settings = TABLE_SETTINGS[pipeline.model.input_modality].parse(_parse_section(data_arguments), "data")
        table_keys, encoding = settings.model_fields_set - {"encoding"}, settings.encoding
        if file and (is_table(file) or table_keys):  # a table setting overrides the file's suffix
            return _print_predictions(predict_table(run, file, settings), pipeline, as_json)
        if table_keys:
            raise RnnhubError(
                f"data.{min(table_keys)} is for a table, but standard input has one text per line. Use --input."
            )
        lines = read_lines(file, encoding) if file else decode_lines(sys.stdin.buffer, "standard input", encoding)
        results = run(line for _, line in lines)
    for result in results:
        print_json(result) if as_json else print(*map(to_printable, pipeline.format_columns(result).values()), sep="\t")
        if batch_size == 1:  # for a program that writes an input and waits for its result
            sys.stdout.flush()
    return None


def _check_texts(texts: list[str]) -> None:
    """Reject a file name or a mistyped setting, which the model would process like any other text."""
    for text in texts:
        if text == "-":
            hint = "To read standard input, give no texts"
        elif re.fullmatch(r"[a-z_.]{2,}=[^\s=]+", text):
            hint = "A setting is written decoding.KEY=VALUE or data.KEY=VALUE"
        elif Path(text).suffix and os.path.isfile(text):  # noqa: PTH113, as Path's raises for a long text
            hint = "To read that file, put --input before it"
        else:
            continue
        raise RnnhubError(f"Got {text!r:.60} as a text. {hint}. If it is one, give it on standard input.")


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, which otherwise spends a fifth of the startup time scanning what imports create."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parse_section(arguments: list[str]) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in parse_settings(arguments).items()}


def _print_predictions(rows: Iterable[tuple[dict[str, Any], Any]], pipeline: "Pipeline[Any]", as_json: bool) -> None:
    """Print the input table with the prediction columns as CSV, or as JSON with the key "prediction"."""
    from rnnhub.data.columns import deduplicate_names

    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(newline="")
    header = None
    for cells, result in rows:
        if as_json:
            cells = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in cells.items()}
            print_json(dict(zip(deduplicate_names([*cells, "prediction"]), [*cells.values(), result], strict=True)))
            continue
        predicted = pipeline.format_columns(result)
        if header is None:
            header = list(cells)
            _print_csv_row(deduplicate_names([*header, *(f"predicted_{name}" for name in predicted)]))
        if extra := cells.keys() - set(header):
            raise RnnhubError(
                f"A later row has {min(extra)!r}, which the first lacks, so CSV cannot hold it. Add --json."
            )
        _print_csv_row([*(cells.get(column) for column in header), *predicted.values()])


def _print_records(rows: Iterable[dict[str, Any]], as_json: bool) -> None:
    for index, row in enumerate(rows):
        if not index and not as_json:
            _print_csv_row(list(row))
        print_json(row) if as_json else _print_csv_row(list(row.values()))


def _print_csv_row(cells: list[Any]) -> None:
    # The writer quotes only the characters of its line terminator, so the default CRLF is kept and then removed.
    csv.writer(line := io.StringIO()).writerow(map(_escape_cell, cells))
    print(line.getvalue().removesuffix("\r\n"))


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", value) else value
