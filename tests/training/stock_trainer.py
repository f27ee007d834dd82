"""A user script that runs a stock Trainer. Usage: DIRECTORY RANK_COUNT [STRATEGY]"""

import json
import sys
from pathlib import Path

import lightning

from rnnhub.tasks import TASKS
from tests.helpers import make_data_module, make_quiet_trainer, make_tiny_module


def main(directory, rank_count, strategy="auto"):
    results, is_full_run = {}, strategy == "auto"  # other strategies start processes for every call
    for task in TASKS:
        files = {path.parent.name: path for path in (directory / task).glob("*/*")}

        def make_trainer(**options):
            return make_quiet_trainer(devices=rank_count, strategy=strategy, **options)

        for accumulation in (1, 3) if is_full_run else (1,):
            lightning.seed_everything(0, verbose=False)
            # Adam would hide a wrongly scaled loss. Batches of five give the ranks unequal shards.
            module = make_tiny_module(task, optimizer="sgd", lr=0.1)
            fit_trainer = make_trainer(max_epochs=2, accumulate_grad_batches=accumulation)
            fit_trainer.fit(module, make_data_module(task, files["train"], batch_size=5))
            module.save_pretrained(directory / f"{task}-{rank_count}-{strategy}-{accumulation}")
        for name in ("odd", "few") if is_full_run else ():
            module = TASKS[task].load_class("Module").from_pretrained(directory / f"{task}-model")
            test_trainer = make_trainer()
            results[f"{task} {name}"] = test_trainer.test(
                module, make_data_module(task, {"test": files[name]}), verbose=False
            )[0]
    if fit_trainer.is_global_zero:
        (directory / f"scores-{rank_count}-{strategy}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
