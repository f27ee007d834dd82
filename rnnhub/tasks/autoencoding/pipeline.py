"""The pipeline that encodes texts as vectors, decodes vectors to texts, and reconstructs texts."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.autoencoding.model import AutoencodingModel
from rnnhub.tasks.base.options import BeamSearchOptions, VectorOptions
from rnnhub.tasks.base.pipeline import Pipeline, Record, wrap_single_result
from rnnhub.text.sentences import join_sentences
from rnnhub.utils.errors import RnnhubError

MAX_PIECES = 4096  # the number of pieces whose vectors are in memory at once


class AutoencodingOptions(VectorOptions, BeamSearchOptions):
    reconstruct: bool = Field(True, description="Return {reconstruction_text}; false returns only the vector.")
    output_vectors: bool = Field(False, description="Add the text's vector to a reconstruction.")


class AutoencodingPipeline(Pipeline[AutoencodingOptions]):
    model: AutoencodingModel
    options_class = AutoencodingOptions

    def predict(self, inputs: str | Iterable[str], options: AutoencodingOptions) -> Any:
        """Return `[{"reconstruction_text"}]` for one text, and one such dict for each of several."""
        if not options.reconstruct:
            return self._map_inputs(lambda texts: self._encode_texts(texts)[0].tolist(), inputs)
        return wrap_single_result(self._map_inputs(functools.partial(self._reconstruct_texts, options=options), inputs))

    def encode(self, texts: str | Iterable[str]) -> np.ndarray:
        """Encode texts. One that exceeds `model.max_length` is split, and gives the mean direction of its pieces.

        Args:
            texts: one text or several.

        Returns:
            float32 unit vectors: (vector_size,) for one text, else (texts, vector_size). A blank text gives zeros.
        """
        vectors = self._map_inputs(lambda batch: list(self._encode_texts(batch)[0]), texts)
        if isinstance(texts, str):
            return vectors
        return np.array(list(vectors), np.float32).reshape(-1, self.model.config.vector_width)

    def decode(self, vectors: ArrayLike | torch.Tensor, **options: Any) -> str | list[str]:
        """Decode vectors, of which only the direction matters.

        Args:
            vectors: (vector_size,) or (rows, vector_size). Zeros give the empty text.
            options: `num_beams`, `length_penalty` and `max_new_tokens`.

        Returns:
            One text, or a list with a text for each row.
        """
        search_options, size = BeamSearchOptions.parse(options), self.model.config.vector_width
        values = _parse_vectors(vectors, size)
        texts = self._decode_vectors(_normalize_vectors(values.reshape(-1, size)), search_options)
        return texts[0] if values.shape == (size,) else texts

    def format_columns(self, result: Record | list[float]) -> Record:
        return result if isinstance(result, dict) else {"vector": result}

    def _reconstruct_texts(self, texts: list[str], options: AutoencodingOptions) -> list[Record]:
        return [
            {"reconstruction_text": join_sentences(pieces)}
            | ({"vector": vector.tolist()} if options.output_vectors else {})
            for vector, pieces in zip(*self._encode_texts(texts, options), strict=True)
        ]

    def _encode_texts(
        self, texts: list[str], options: BeamSearchOptions | None = None
    ) -> tuple[np.ndarray, list[list[str]]]:
        """Return the vectors (texts, vector_size) and, with `options`, the reconstructions of each text's pieces."""

        def encode_batch(batch: list[list[int]]) -> list[np.ndarray]:
            ids, lengths = pad_sequences(batch)
            return list(self.model.compute_vectors(ids.to(self.device), lengths).float().numpy(force=True))

        totals = np.zeros((len(texts), self.model.config.vector_width))
        reconstructions: list[list[str]] = [[] for _ in texts]
        pieces = ((index, piece) for index, parts in enumerate(self.model.split_texts(texts)) for piece in parts)
        while group := list(itertools.islice(pieces, MAX_PIECES)):
            indices, sources = [index for index, _ in group], self.model.tokenizer.encode_sentences(p for _, p in group)
            sizes = [len(ids) for ids in sources]
            vectors = np.array(self._run_batches(encode_batch, sources, sizes), np.float32)
            if not np.isfinite(vectors).all():
                raise RnnhubError("The model's vectors are not finite. Try precision=float32.")
            np.add.at(totals, indices, np.array(sizes)[:, None] * vectors)
            for index, text in zip(indices, self._decode_vectors(vectors, options), strict=True) if options else ():
                reconstructions[index].append(text)
        return _normalize_vectors(totals), reconstructions

    def _decode_vectors(self, vectors: np.ndarray, options: BeamSearchOptions) -> list[str]:
        model, search_config = self.model, options.build_search_config(self.model.config)
        max_tokens = min(model.config.max_length, options.max_new_tokens or model.config.max_length)

        def decode_batch(batch: list[np.ndarray]) -> list[str]:
            state = model.start_decoder(torch.from_numpy(np.stack(batch)).to(model.bias))
            beams = model.run_beam_search(state, [max_tokens] * len(batch), search_config)
            return [model.decode_hypothesis(best) for best, *_ in beams]

        nonzero_mask = np.asarray(vectors.any(1))
        rows = list(vectors[nonzero_mask])
        sizes = [model.config.max_length * search_config.num_beams] * len(rows)
        texts = iter(self._run_batches(decode_batch, rows, sizes))
        return [next(texts) if is_nonzero else "" for is_nonzero in nonzero_mask]


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale (..., size) to float32 unit vectors, or zeros. Dividing by the maximum first prevents overflow."""
    scaled = vectors / np.abs(vectors).max(-1, keepdims=True).clip(np.finfo(vectors.dtype).tiny)
    return (scaled / np.linalg.norm(scaled, axis=-1, keepdims=True).clip(1e-20)).astype(np.float32)


def _parse_vectors(vectors: object, size: int) -> np.ndarray:
    """Validate `vectors` as a float64 array: (size,), (rows, size), or (0,) for an empty list."""
    expected = f"decode takes a vector of {size} numbers, or an array of shape (rows, {size})"
    try:
        values = np.asarray(vectors.tolist() if isinstance(vectors, torch.Tensor) else vectors)
    except (ValueError, TypeError, RuntimeError):  # the last two are for a list of tensors that NumPy cannot convert
        raise RnnhubError(f"{expected}; got a {type(vectors).__name__} that does not make an array.") from None
    if values.dtype.kind not in "fiu":
        raise RnnhubError(f"{expected}; got {vectors!r:.60}.")
    if values.shape not in ((size,), (0,)) and values.shape[1:] != (size,):
        raise RnnhubError(f"{expected}; got shape {values.shape}.")
    if len(invalid := np.flatnonzero(~np.isfinite(values))):
        raise RnnhubError(f"Vector {invalid[0] // size} has {values.flat[invalid[0]]} at index {invalid[0] % size}.")
    return values.astype(np.float64)
