"""Experiment tracking: CSV logs with a learning curve, and optionally Weights & Biases."""

import itertools
import logging
import os
import re
import shlex
import uuid
from typing import Any

from lightning.pytorch.loggers import CSVLogger, WandbLogger

from rnnhub.data.formats.files import summarize_error
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, Manifest
from rnnhub.hub.resolve import ModelEntry
from rnnhub.training.learning_curve import draw_learning_curve, read_metrics
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.load import pipeline
from rnnhub.workflows.plan import TrainingPlan
from rnnhub.workflows.runs import RunDirectory

logger = logging.getLogger(__name__)

# By default the client also records the machine, the git remote, the command line, the console and the installed
# packages. These settings take precedence over environment variables.
_PRIVACY_SETTINGS: dict[str, Any] = {
    "host": "",
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class ExperimentTracker:
    """A run's loggers. Every rank uses `loggers`; only rank 0 calls the methods."""

    def __init__(self, plan: TrainingPlan, run: RunDirectory) -> None:
        self.plan, self.run = plan, run
        self.wandb: Any = None
        self.loggers: list[Any] = [] if plan.recipe.logger == "none" else [CSVLogger(run.state_directory, name="logs")]
        if plan.recipe.logger == "wandb":
            self.loggers.append(WandbLogger(save_dir=run.state_directory))  # it joins the run that `start` opens

    def start(self, settings: dict[str, Any]) -> None:
        if self.plan.recipe.logger == "wandb":
            self._start_wandb(settings | {"data.source": self.plan.data.get_split_name("train")})

    def _start_wandb(self, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # A resumed run keeps its id. In a sweep, the W&B agent sets it.
        id_file = self.run.state_directory / "wandb-id"
        if not id_file.exists():
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], "utf-8")
        try:
            mode: Any = wandb.setup().settings.mode
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                logger.warning("Not logged in to Weights & Biases, so logging offline.")
                mode = "offline"
            self.wandb = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "rnnhub"),
                name=os.environ.get("WANDB_NAME", self.run.output_directory.absolute().name),
                id=id_file.read_text("utf-8"),
                resume="allow",  # an offline run stores this for `wandb sync`
                mode=mode,
                config=config,
                allow_val_change=True,  # a resumed run may be on other hardware
                dir=self.run.state_directory,
                settings=wandb.Settings(**_PRIVACY_SETTINGS),
            )
        except wandb.Error as error:
            raise RnnhubError(
                f"Weights & Biases: {summarize_error(error)}. WANDB_MODE=offline needs no server."
            ) from None
        if self.wandb.offline:  # logged at the start, since a killed run prints no summary
            logger.warning("To upload this run: wandb sync %s", shlex.quote(self.wandb.settings.sync_dir))

    def finish(self, entry: ModelEntry | None) -> None:
        """Write the learning curve and close the W&B run. `entry` is None if no model was saved."""
        if series := read_metrics(self.run.state_directory / "logs"):
            curve = draw_learning_curve(series, next(iter(self.plan.module.get_primary_metrics())))
            (self.run.state_directory / "learning-curve.svg").write_text(curve, "utf-8")
        if self.wandb is not None:
            if entry is not None:
                self._log_samples()
                self._log_model(entry)
            self.wandb.finish(exit_code=int(entry is None))

    def _log_samples(self) -> None:
        import wandb

        data, sample_count = self.plan.data, self.plan.recipe.log_samples
        if not sample_count or "validation" not in data.splits:
            return
        predict = pipeline(self.run.output_directory)
        records = list(itertools.islice(data.iter_records("validation"), sample_count))
        inputs, references = zip(*map(data.get_sample, records), strict=True)
        cells = [predict.format_columns(result) for result in predict(inputs)]
        samples = zip(map(data.get_caption, records), references, cells, strict=True)
        rows = [[caption, reference, *row.values()] for caption, reference, row in samples]
        columns: Any = [predict.model.input_modality, "truth", *(f"predicted {name}" for name in cells[0])]
        self.wandb.log({"samples": wandb.Table(columns, rows)})

    def _log_model(self, entry: ModelEntry) -> None:
        import wandb

        self.wandb.summary.update(entry.scores)
        name = re.sub(r"[^\w.-]", "-", self.run.output_directory.absolute().name, flags=re.ASCII)[:100]
        artifact = wandb.Artifact(name, type="model", metadata=entry.scores)
        data_files = Manifest.read(self.run.output_directory).data_files  # a tokenizer.json may be the user's
        for filename in (CONFIG_NAME, *data_files, CARD_NAME):
            artifact.add_file(str(self.run.output_directory / filename))
        self.wandb.log_artifact(artifact)
