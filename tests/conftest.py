import os
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.kernels.parity import use_threads

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpora():
    """The directory that contains the real corpora."""
    if not os.environ.get("RNNHUB_DATA_DIR"):
        pytest.skip("needs the real corpora: set RNNHUB_DATA_DIR")
    return Path(os.environ["RNNHUB_DATA_DIR"])


@pytest.fixture(scope="session")
def hugging_face():
    if not os.environ.get("RNNHUB_TEST_HUB"):
        pytest.skip("downloads a model from the Hugging Face Hub: set RNNHUB_TEST_HUB=1")


@pytest.fixture(autouse=True)
def one_thread():
    """One thread by default: on a loaded machine, every multithreaded torch operation waits for a free core."""
    with use_threads(1):
        yield
