import datetime
import os

import pytest
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def process_group():
    if "LOCAL_RANK" in os.environ:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    yield
    if "LOCAL_RANK" in os.environ:
        dist.destroy_process_group()


@pytest.fixture
def folder(tmp_path):
    """Return a temporary folder that is the same on both ranks."""
    box = [tmp_path]
    dist.broadcast_object_list(box)
    return box[0]
