"""The cache key of rows that the teacher labels."""

from pathlib import Path

import rnnhub
from rnnhub.training.distillation import data
from rnnhub.training.preprocessing.code_digest import find_source_files
from rnnhub.workflows.plan import build_plan


def test_pseudo_label_fingerprint_covers_student_code(monkeypatch):
    plan = build_plan({"teacher": "sentiment-en", "data": {"source": "sample-opinions"}})
    source = data.PseudoLabeledSource("texts", ["A fine film."], plan.data)
    student_file = Path(rnnhub.__file__).parent / "tasks" / "classification" / "student.py"
    fingerprint, read_bytes = source.compute_fingerprint(), Path.read_bytes
    assert student_file in find_source_files(plan.data.get_code_modules())
    monkeypatch.setattr(data, "compute_code_digest", data.compute_code_digest.__wrapped__)
    assert source.compute_fingerprint() == fingerprint
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"# edited\n" * (path == student_file))
    assert source.compute_fingerprint() != fingerprint
