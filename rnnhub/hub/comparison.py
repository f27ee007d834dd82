"""The comparison of a distilled model with its teacher, as stored in config.json."""

from pydantic import Field

from rnnhub.utils.settings import Settings


class TeacherEvaluation(Settings):
    """The teacher's and the student's scores on one split."""

    dataset: str = Field(description="The dataset's name.")
    split: str = Field(description="The split's name.")
    rows: int = Field(description="The number of evaluated rows.")
    agreement: float = Field(description="The student's score with the teacher's predictions as the targets.")
    teacher: float | None = Field(None, description="The teacher's score, if the rows have gold labels.")
    student: float | None = Field(None, description="The student's score, if the rows have gold labels.")


class TeacherComparison(Settings):
    """The teacher's identity, and its size, scores and throughput beside the student's."""

    name: str = Field(description="The teacher's name.")
    license: str = Field(description="The teacher's license id.")
    size: int = Field(description="The teacher's size in bytes.")
    metric: str = Field(description="The metric of the scores in `trials`.")
    trials: tuple[TeacherEvaluation, ...] = Field(description="The scores on each evaluated split.")
    texts_per_second: float = Field(description="The teacher's throughput on a CPU.")
    students_texts_per_second: float = Field(description="The student's throughput on the same texts.")

    def build_table(self, student_size: int) -> list[tuple[str, ...]]:
        """Return a header and rows of formatted cells. `student_size` is in bytes."""
        rows: list[tuple[str, ...]] = [("", "teacher", "student", "agreement")]
        for result in self.trials:
            scores = ("" if value is None else f"{100 * value:.2f}" for value in (result.teacher, result.student))
            title = f"{result.dataset} {result.split} {self.metric}, {result.rows:,} rows"
            rows.append((title, *scores, f"{100 * result.agreement:.2f}"))
        rows.append(("megabytes", f"{self.size / 1e6:.1f}", f"{student_size / 1e6:.1f}", ""))
        rows.append(("texts a second", f"{self.texts_per_second:,.0f}", f"{self.students_texts_per_second:,.0f}", ""))
        return rows
