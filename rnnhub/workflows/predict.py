"""Predictions for files, streamed row by row so that memory does not grow with the file size."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rnnhub.data.columns import Row, find_text_column, get_cell, to_text
from rnnhub.data.formats.tables import TableSettings, TextSettings, read_table
from rnnhub.data.readers.speech.audio_columns import AudioSettings, make_audio_getter
from rnnhub.tasks.base.pipeline import Record
from rnnhub.utils.settings import Settings
from rnnhub.utils.temporary import create_temporary_directory

# By a model's `input_modality`.
TABLE_SETTINGS: dict[str, type[TableSettings]] = {"text": TextSettings, "audio": AudioSettings}


def predict_table(
    predict: Callable[[Iterator], Iterator], path: Path, settings: TableSettings
) -> Iterator[tuple[Record, Any]]:
    """Yield the cells of each row of a table of texts or recordings, with the result for its input."""
    rows = read_table(path, settings)
    if (first := next(rows, None)) is None:
        return
    rows, input_rows = itertools.tee(itertools.chain([first], rows))
    inputs = map(_make_input_getter(first, settings, path.parent), input_rows)
    yield from ((row.cells, result) for result, row in zip(predict(inputs), rows, strict=True))


def predict_files(
    pipeline: Any, paths: list[Path], stream: BinaryIO, data: Record, options: Settings, plot_path: Path | None
) -> Iterator[Record]:
    """Yield a `NumericPipeline`'s output rows for each file, or for `stream` if `paths` is empty."""
    settings = pipeline.table_settings_class.parse(data, "data")
    arguments = (settings, options, plot_path) if plot_path else (settings, options)
    for path in paths:
        file_column = {"file": str(path)} if len(paths) > 1 else {}
        yield from (file_column | row for row in pipeline.predict_file(path, *arguments))
    if not paths:
        with create_temporary_directory() as directory:  # a table is read more than once
            (path := directory / "standard input").write_bytes(stream.read())
            yield from pipeline.predict_file(path, *arguments)


def _make_input_getter(first: Row, settings: Any, directory: Path) -> Callable[[Row], Any]:
    if isinstance(settings, AudioSettings):
        return make_audio_getter(first, settings, directory)
    column = find_text_column(first, settings.text_column, "data.text_column")
    return lambda row: to_text(get_cell(row, column), row.location)
