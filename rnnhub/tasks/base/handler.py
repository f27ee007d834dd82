"""The base HTTP handler: a task's request format, limits and front-page widget."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

from rnnhub.tasks.base.pipeline import Pipeline, Record
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings


class LiveSession(Protocol):
    """One input that arrives in chunks over a WebSocket. Each method returns the result so far."""

    def feed(self, chunk: bytes) -> Record: ...

    def finish(self) -> Record: ...


class Handler:
    """An adapter from a pipeline to the Hugging Face inference format.

    A subclass's docstring describes its results in the OpenAPI schema. `parse_parameters`, `parse_input` and
    `estimate_cost` run on the event loop, and must be quick. The other methods run in the model's worker thread.
    """

    widget: ClassVar[str]  # a key of WIDGETS in serve/static/widgets.js
    parameters_class: ClassVar[type[Settings]]  # the pipeline's `options_class`, or a subclass
    default_parameters: ClassVar[Mapping[str, Any]] = {}  # where the HTTP format's default is not the pipeline's
    max_parameters: ClassVar[Mapping[str, int]] = {}  # the maximum of a number, or of a list's length
    local_parameters: ClassVar[tuple[str, ...]] = ()  # not accepted over HTTP: list any option that can name a file
    input_schema: ClassVar[Mapping[str, Any]] = {"type": "string", "description": "A text."}
    accepts_lists: ClassVar[bool] = True  # whether a JSON array is several inputs
    accepts_files: ClassVar[bool] = False  # whether a body that is not JSON is an input, as bytes
    emits_warnings: ClassVar[bool] = False  # whether `predict_batch` can call `warn_once`
    max_body_bytes: ClassVar[int] = 1_000_000
    max_cost: ClassVar[int] = 50_000  # of a request, in `cost_unit`: about a second of computation
    cost_unit: ClassVar[str] = "characters"

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline, self.config = pipeline, pipeline.model.config

    @classmethod
    def build_parameters_schema(cls) -> Record:
        """Return the JSON schema of a request's `parameters`."""
        schema = cls.parameters_class.model_json_schema()
        properties = schema["properties"]
        for name in cls.local_parameters:
            del properties[name]
        for name, default in cls.default_parameters.items():
            properties[name]["default"] = default
        for name, limit in cls.max_parameters.items():
            for variant in properties[name].get("anyOf", [properties[name]]):
                if keyword := {"array": "maxItems", "integer": "maximum", "number": "maximum"}.get(variant["type"]):
                    variant[keyword] = limit
        return schema

    def parse_parameters(self, values: Mapping[str, Any]) -> Settings:
        """Validate a request's parameters as call options, with this handler's defaults and limits."""
        for name in values.keys() & self.local_parameters:
            raise RnnhubError(f"Unknown setting 'parameters.{name}'. It is not available over HTTP.")
        parameters = self.parameters_class.parse({**self.default_parameters, **values}, "parameters")
        for name, limit in self.max_parameters.items():
            value = getattr(parameters, name) or 0
            if (len(value) if isinstance(value, tuple) else value) > limit:
                raise RnnhubError(f"parameters.{name} exceeds the server's limit of {limit:,}.")
        self.pipeline.check_options(parameters)
        return parameters

    def parse_input(self, value: object, name: str) -> Any:
        """Return the batch item for an input. It must never be a value that the pipeline treats as a path."""
        if not isinstance(value, str):
            raise RnnhubError(f"{name} must be a text; got {value!r:.60}.")
        return value

    def estimate_cost(self, item: Any, parameters: Any) -> float:
        """Return the cost of one item, in `cost_unit`."""
        return len(item)

    def predict_batch(self, items: list[Any], parameters: Any) -> list[Any]:
        """Return a JSON-serializable result for each item. The items may come from several requests."""
        return self.pipeline.predict(items, parameters)

    def format_single_result(self, result: Any) -> Any:
        """Return the response body for an input that was not in a list."""
        return result

    def stream_events(self, item: Any, parameters: Any) -> Iterator[Record]:
        """Lazily yield the server-sent events for one item."""
        raise RnnhubError("This model does not stream. Leave out stream.")

    def open_session(self, values: Mapping[str, Any]) -> LiveSession:
        """Start a WebSocket session with the unvalidated parameters `values`."""
        raise RnnhubError("This model takes no live input. Send it a POST request.")

    def get_widget_settings(self) -> Record:
        return {"example": self.pipeline.model.about.example or self.pipeline.model.example}


class LabelHandler(Handler):
    """For each text, a list of {label, score} by descending score. One text gives a list of one such list."""

    widget = "scores"
    default_parameters: ClassVar[Mapping[str, Any]] = {"top_k": None}

    def format_single_result(self, result: Any) -> Any:
        return [result] if isinstance(result, list) else result
